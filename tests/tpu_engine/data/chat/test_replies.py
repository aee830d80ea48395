"""Sampled tokens are read back into the message that a template would have written them for."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.reference.environment import trl_templates
from tests.tpu_engine.data.chat.test_trl_templates import tokenizer_for
from tests.tpu_engine.data.layouts.test_labels import template
from tests.tpu_engine.data.workshop import PLAIN, assistant, make_tokenizer, user
from tpu_engine.data.chat.call_arguments import typed
from tpu_engine.data.chat.format import ChatFormat
from tpu_engine.data.chat.tokenizer import recipe_template
from tpu_engine.data.layouts.sample import Sample
from tpu_engine.data.record import BadRow
from tpu_engine.errors import BadInput
from tpu_engine.recipe.data import Data
from tpu_engine.serving.text import Detokenizer

ARGUMENTS = {"port": 'Leith, "old": {é}', "code": "007", "days": 3, "high": True, "at": [1.5, 2], "unit": {"of": "m"}}
TAGGED = {"port": "a </function> b </parameter> c </think> d </tool_call> e </arg_value> f"}
KINDS = {str: "string", int: "integer", bool: "boolean", list: "array", dict: "object"}
PROPERTIES = {name: {"type": KINDS[type(value)], "description": "."} for name, value in ARGUMENTS.items()}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Finds it.", "parameters": PARAMETERS}}]
UNESCAPED = "lfm2_2_5_vl_v2"  # It does not escape a quotation mark in an argument, so nothing can read one back.
DROPS_CALLS = "deepseekv3_v3"  # It writes a call only in a turn that has nothing else.
THOUGHT = {"reasoning_content": "By the table.\nIt says so."}
CHANNELS = (
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}"
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    "<|channel|>final<|message|>{{ m.content }}<|return|>{% else %}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


def calling(*arguments, content=""):
    functions = [{"name": "tide", "arguments": each} for each in arguments]
    calls = [{"type": "function", "id": f"call{i:05}", "function": each} for i, each in enumerate(functions)]
    return assistant(content) | {"tool_calls": calls}


TURNS = {
    "plain": assistant("At noon.\n\nOr {so}."),
    "reasoning": assistant("At noon.") | THOUGHT,
    "call": calling(ARGUMENTS),
    "tags in a call": calling(TAGGED),
    "reasoning and a call": calling(ARGUMENTS) | THOUGHT,
    "text and two calls": calling(ARGUMENTS, {"port": "Oban"}, content="Let me look."),
}


def streamed(chat, prompt, ids, tools=None):
    """The reasoning and the content, a token at a time."""
    reader = chat.reader(prompt, tools)
    detokenizer = Detokenizer(reader.text.decode, [])
    deltas = [reader.feed(detokenizer.add(token)) for token in ids]
    deltas += [reader.feed(detokenizer.rest()), reader.finish(is_cut=False)]
    return "".join(delta.reasoning for delta in deltas), "".join(delta.content for delta in deltas)


def read_back(chat, turn, tools=TOOLS):
    """What is read of the labels that training makes of the turn, which may be several messages."""
    tools = tools if "tool_calls" in turn else None
    (passage,) = chat.encoder.passages(Sample([user("When?")], [[turn]], tools))
    reasoning, content, calls = "", "", []
    for each in (*passage.earlier, passage):
        for span in each.spans:
            alone = type(each)(each.text, [span])
            tokens = chat.encoder.tokens(alone, *chat.encoder.encode([alone]))
            prompt = tokens["ids"][: tokens["supervised"].argmax()].tolist()
            ids = tokens["ids"][tokens["supervised"]].tolist()
            reply = chat.read(prompt, [*ids, chat.stop_ids[0]], tools)
            assert streamed(chat, prompt, ids, tools) == (reply.reasoning, reply.content)
            reasoning, content = reasoning + reply.reasoning, content + reply.content
            calls += [call.arguments for call in reply.calls if call.name == "tide"]
    return reasoning, content, calls


def check_round_trip(chat, turn, tools=TOOLS):
    reasoning, content = turn.get("reasoning_content", ""), turn["content"]
    dialect = chat.encoder.chat.dialect
    if "tool_calls" in turn and content and dialect.drops_text_of_call:
        reasoning, content = content if dialect.keeps_reasoning_of_call else "", ""
    calls = [call["function"]["arguments"] for call in turn.get("tool_calls", [])]
    assert read_back(chat, turn, tools) == (reasoning, content, calls)


def bundled(name):
    return ChatFormat(tokenizer_for(recipe_template(Data(chat_template=name))), Data())


def read(chat, text, tools=None, spelled=""):
    """The reply that is `text`, then `spelled` one character a token, then a stop."""
    ids = chat.tokenizer.encode(text, add_special_tokens=False)
    ids += [token for char in spelled for token in chat.tokenizer.encode(char, add_special_tokens=False)]
    return chat.read(chat.prompt_ids("When?"), [*ids, chat.stop_ids[0]], tools)


@pytest.mark.parametrize("kind", TURNS)
@pytest.mark.parametrize("name", ["chatml", "mistral"])
def test_the_bundled_templates(name, kind):
    check_round_trip(bundled(name), TURNS[kind])


@pytest.mark.full
def test_every_template_of_trl_that_is_accepted():
    read_right, wrong = 0, []
    for file in sorted(trl_templates().glob("*.jinja")):
        chat = ChatFormat(tokenizer_for(file.read_text()), Data())
        for kind, turn in TURNS.items():
            if file.name.startswith(UNESCAPED) and "tool_calls" in turn:
                turn = turn | calling({"port": "Leith", "days": 3}, content=turn["content"])
            try:
                check_round_trip(chat, turn)
                read_right += 1
            except (BadInput, BadRow) as error:
                assert "data.chat_template" in str(error)
            except AssertionError as error:
                wrong.append(f"{file.name}, {kind}: {str(error)[:300]}")
    print(read_right)
    assert not wrong, "\n".join(wrong)
    assert read_right > 800


@pytest.mark.full
@pytest.mark.parametrize("family", ["nemotron_3", "glm4", "deepseekv3", "qwen3_8", "muse_glimmer"])
def test_these_families_templates_refuse_nothing(family, tmp_path):
    """GLM stops at tokens that its generation config lists, and DeepSeek's tools are described in the prompt."""
    files = [file for file in trl_templates().glob(f"{family}*.jinja") if not file.name.startswith(DROPS_CALLS)]
    assert files
    for file in files:
        tokenizer = tokenizer_for(file.read_text())
        if family == "glm4":
            stops = tokenizer.convert_tokens_to_ids(["<|user|>", "<|observation|>"])
            (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
            tokenizer.name_or_path = str(tmp_path)
        chat = ChatFormat(tokenizer, Data())
        for turn in TURNS.values():
            check_round_trip(chat, turn, None if family == "deepseekv3" else TOOLS)


def test_what_only_looks_like_a_call_is_text():
    chat = bundled("chatml")
    call = '<tool_call>\n{"name": "tide", "arguments": {}}\n</tool_call>'
    assert not read(chat, f"<think>{call}", TOOLS).calls
    assert read(chat, call).content == call
    assert read(chat, "<tool_call>{oops", TOOLS).content == "<tool_call>{oops"
    reply = read(chat, f"<think>{call}</think>So: {call}\n{call}", TOOLS)
    assert (reply.reasoning, reply.content, len(reply.calls), reply.finish_reason) == (call, "So:", 2, "tool_calls")
    cut = chat.read(chat.prompt_ids("When?"), chat.tokenizer.encode(call, add_special_tokens=False), TOOLS)
    assert (cut.content, cut.calls, cut.finish_reason) == (call, [], "length")
    assert not ChatFormat(make_tokenizer(), Data()).reads_calls


def test_a_mark_that_has_a_token_is_not_one_when_it_is_spelled_out():
    thought = "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}"
    specials = ("<turn>", "<end>", "<|channel>", "<channel|>")
    chat = ChatFormat(make_tokenizer(template(thought + "{{ m.content }}"), specials), Data())
    reply = read(chat, "<|channel>thought\nSee the table.\n<channel|>Twelve.")
    assert (reply.reasoning, reply.content, reply.completion) == ("See the table.", "Twelve.", "Twelve.")
    assert reply.full_text == "\nSee the table.\nTwelve."
    assert read(chat, "<|channel>thought\nIt ends at ", spelled="<channel|>.").reasoning == "It ends at <channel|>."


def test_the_full_text_has_what_the_prompt_opened():
    chat = ChatFormat(make_tokenizer(template(opening="<think>\n")), Data())
    reply = read(chat, "Add them.</think><answer>2</answer>")
    assert (reply.reasoning, reply.content) == ("Add them.", "<answer>2</answer>")
    assert reply.full_text == "<think>\nAdd them.</think><answer>2</answer>"


@pytest.mark.parametrize(
    ("text", "full_text"),
    [
        ("<|channel|>final<|message|>ok", "ok"),
        ("<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>ok", "hm\nok"),
        ("<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>fin", "hm"),
    ],
)
def test_the_full_text_has_no_headers(text, full_text):
    chat = ChatFormat(tokenizer_for(CHANNELS), Data())
    assert read(chat, text).full_text == full_text


def test_think_tags_stay_for_graders_where_the_template_knows_no_reasoning_and_in_raw_text():
    text = "<think>x</think>ok"
    reply = read(ChatFormat(make_tokenizer(PLAIN), Data()), text)
    assert (reply.content, reply.completion) == ("ok", text)
    assert read(ChatFormat(make_tokenizer(PLAIN), Data(chat=False)), text).content == text


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/Code"}, "4", "4"),
        ({"$ref": "#/$defs/Loop"}, "4", 4),
        ({"oneOf": [{"type": "string"}, {"type": "null"}]}, "4", "4"),
        ({"type": ["string", "null"]}, "None", None),
        ({"enum": ["4", "5"]}, "4", "4"),
        ({"enum": [4, "five"]}, "4", 4),
        ({"allOf": [{"const": "true"}]}, "true", "true"),
        ({"type": "number"}, "-4", -4),
        ({"type": "array"}, "['a', True]", ["a", True]),
        ({"type": "number"}, "NaN", "NaN"),
        (None, "a b", "a b"),
    ],
)
def test_an_unquoted_argument_is_typed_by_its_schema(schema, text, value):
    definitions = {"Code": {"type": "string"}, "Loop": {"$ref": "#/$defs/Loop"}}
    assert repr(typed(text, "key", {"properties": {"key": schema}, "$defs": definitions})) == repr(value)


PIECES = [*"a é\n{", "<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "tide"}', "<|im_start|>", "<"]
CHATML = bundled("chatml")


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=10).map("".join))
def test_any_turn_streams_to_what_it_is_read_as_whole(text):
    ids = CHATML.tokenizer.encode(text, add_special_tokens=False)
    reply = read(CHATML, text, TOOLS)
    assert streamed(CHATML, CHATML.prompt_ids("When?"), ids, TOOLS) == (reply.reasoning, reply.content)
    if not (reply.calls or "<think>" in text):
        assert reply.content == text.replace("<|im_start|>", "")
