import functools
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.reference.environment import trl_templates
from tests.tpu_engine.data.workshop import (
    PLAIN,
    WITH_TOOLS,
    assistant,
    examples,
    make_model,
    make_tokenizer,
    runs,
    user,
)
from tpu_engine.data.chat.format import ChatFormat
from tpu_engine.data.chat.tokenizer import load_tokenizer, stop_ids
from tpu_engine.data.encoding.text import TextEncoder
from tpu_engine.data.layouts.to_sample import RowParser
from tpu_engine.errors import BadInput
from tpu_engine.recipe.data import Data, DataSource
from tpu_engine.storage.model_files import pin_model

TALK = [user("hi"), assistant("assistant"), user("assistant\nagain"), assistant("a")]
TRIMMING = PLAIN.replace("m.content", "m.content | trim")
FORGETTING = PLAIN.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
CALL = {"id": "call00001", "type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}
TOOL_ROW = {
    "messages": [
        user("sum"),
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "content": "RESULT", "tool_call_id": "call00001"},
        assistant("two"),
    ],
    "tools": [{"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}],
}


@functools.cache
def encoder_for(template, **options):
    return TextEncoder(make_tokenizer(template, **options), Data())


def encode_all(encoder, row):
    """The examples of a row, the one with its last turn last."""
    (passage,) = encoder.passages(RowParser(DataSource(source="a/b"), chat=True).read(row)[1])
    return [encoder.tokens(each, encoder.encode([each])[0]) for each in (*passage.earlier, passage)]


def encode(encoder, row):
    (tokens,) = encode_all(encoder, row)
    return tokens


def test_ids_are_the_templates_own_with_one_bos(shop):
    (example,) = examples(shop.prepare([{"messages": TALK}]).train)
    assert example["ids"].tolist() == shop.tokenizer.apply_chat_template(TALK)["input_ids"]
    assert example["ids"].tolist().count(shop.tokenizer.bos_token_id) == 1
    assert runs(shop.tokenizer, example) == ["assistant<end>", "a<end>"]


def test_the_last_eos_is_supervised_when_it_is_also_the_pad_token(shop):
    assert shop.tokenizer.pad_token == shop.tokenizer.eos_token
    template = PLAIN.replace("<end>\n", "</s>")
    assert shop.labels([{"messages": TALK}], chat_template=template) == [["assistant</s>", "a</s>"]]


@pytest.mark.parametrize("text", ["the sky", "<s>the sky", "the sky</s>"])
def test_a_text_row_has_one_bos_and_one_eos(shop, text):
    assert shop.texts([{"text": text}]) == ["<s>the sky</s>"]
    assert shop.labels([{"text": text}]) == [["the sky</s>"]]


def test_without_bos_the_first_token_is_not_a_label():
    tokenizer = make_tokenizer(PLAIN.removeprefix("{{ bos_token }}"))
    tokenizer.backend_tokenizer.post_processor = None
    tokens = encode(TextEncoder(tokenizer, Data()), {"text": "question answer"})
    assert tokens["supervised"].tolist() == [False, True, True]


def test_strings_stay_raw_when_asked_or_without_a_template(shop, tmp_path):
    rows = [{"prompt": "the sky is", "completion": " blue"}]
    assert shop.texts(rows, chat=False) == ["<s>the sky is blue</s>"]
    shop.model = make_model(tmp_path / "base", template=None)
    assert shop.labels(rows) == [[" blue</s>"]]
    with pytest.raises(BadInput, match=r"line 1.*set data\.chat_template"):
        shop.prepare([{"messages": TALK}])


def test_a_template_that_rewrites_earlier_turns(shop):
    rows = [{"messages": [user("a"), assistant("<think>x</think>one"), user("b"), assistant("<think>y</think>two")]}]
    assert shop.labels(rows, chat_template=FORGETTING) == [["<think>y</think>two<end>"], ["<think>x</think>one<end>"]]
    audit = shop.prepare(rows, chat_template=FORGETTING).audit
    own = shop.prepare([{"messages": rows[0]["messages"][:2]}], chat_template=FORGETTING).audit["train"]["tokens"]
    assert (audit["train"]["turn_examples"], audit["train"]["turn_tokens"], audit["notes"]) == (1, own, [])


def test_only_the_completion_and_weighted_turns_are_supervised(shop):
    assert shop.labels([{"prompt": TALK[:3], "completion": TALK[3:]}]) == [["a<end>"]]
    assert shop.labels([{"messages": [TALK[0], TALK[1] | {"weight": 0}, *TALK[2:]]}]) == [["a<end>"]]


def test_tool_calls_are_supervised_and_their_results_are_not(shop):
    path = shop.write(WITH_TOOLS.encode("utf-16"), "tools.jinja")
    assert shop.labels([TOOL_ROW], chat_template=path) == [
        ['CALL {"name": "add", "arguments": {"x": 1}}<end>', "two<end>"]
    ]


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        (TOOL_ROW, PLAIN, "line 1: the chat template would silently drop the tool call of turn 2"),
        ({"messages": TALK, "tools": TOOL_ROW["tools"]}, PLAIN, "drop the list of tools"),
        ({"messages": TALK, "system": "S"}, PLAIN.replace("messages", "messages if m.role != 'system'"), r"\(system\)"),
        ({"messages": TALK}, PLAIN.replace("<end>", ""), "could not learn to stop"),
        ({"messages": TALK}, "{% for %}", "the chat template fails"),
        ({"messages": TALK}, "{{ raise_exception('No hi') if messages[0].content == 'hi' }}" + PLAIN, "line 1.*No hi"),
        ({"messages": TALK}, "missing.jinja", "data.chat_template: no file"),
    ],
)
def test_templates_that_cannot_serve_are_refused(shop, row, template, message):
    with pytest.raises(BadInput, match=message):
        shop.prepare([row], chat_template=template)


def test_the_bundled_chatml_has_tools_and_every_turns_reasoning(shop, tmp_path):
    shop.model = make_model(tmp_path / "base", template=None, specials=("<|im_start|>", "<|im_end|>"))
    thoughtful = {"messages": [user("a"), assistant("one") | {"reasoning_content": "x"}, *TALK[2:]]}
    assert shop.labels([TOOL_ROW, thoughtful], chat_template="chatml") == [
        ['<tool_call>\n{"name": "add", "arguments": {"x": 1}}\n</tool_call><|im_end|>', "two<|im_end|>"],
        ["<think>\nx\n</think>\n\none<|im_end|>", "a<|im_end|>"],
    ]
    assert shop.texts([{"messages": TALK[:2], "system": "S"}], chat_template="chatml") == [
        "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\nassistant<|im_end|>\n"
    ]


def test_the_bundled_mistral_keeps_the_system_prompt(shop):
    rows = [{"messages": [user("a"), assistant("b"), user("c"), assistant("d")], "system": "S"}]
    assert shop.texts(rows, chat_template="mistral") == ["<s>[INST] S\n\na[/INST] b</s>[INST] c[/INST] d</s>"]
    nemo = shop.texts(rows, chat_template="mistral", chat_options={"spaces": False})
    assert nemo == ["<s>[INST]S\n\na[/INST]b</s>[INST]c[/INST]d</s>"]


def test_a_file_comes_before_a_bundled_template_and_a_folder_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("chatml").write_text(PLAIN)
    Path("mistral").mkdir()
    assert Data(chat_template="chatml").chat_template == str(tmp_path / "chatml")
    assert Data(chat_template="mistral").chat_template == "mistral"


def test_truncation_that_leaves_no_labels_drops_the_row(shop):
    fine, long_answer = {"prompt": "a", "completion": "b"}, {"prompt": "a", "completion": "b" * 50}
    long_prompt = {"prompt": "q" * 50, "completion": "b"}
    rows = [fine, long_prompt, long_answer, fine]
    audit = shop.prepare(rows, max_length=20).audit["train"]
    assert (audit["dropped"], audit["dropped_rows"][0]["line"]) == ({"no_labels": 1}, 2)
    assert (audit["truncated"], audit["truncated_rows"][0]["line"]) == (1, 3)
    assert shop.prepare(rows, max_length=20, truncation="drop").audit["train"]["dropped"] == {"too_long": 2}
    assert shop.labels([long_prompt, long_answer], max_length=9, truncation="keep_end") == [["b<end>"], ["bbbbbb<end>"]]
    with pytest.raises(BadInput, match=r"(?s)none of its 1 rows.*max_length"):
        shop.prepare([long_prompt], max_length=20)


def test_the_suggested_length_counts_rows_that_were_dropped_as_too_long(shop):
    audit = shop.prepare([{"prompt": "q" * size, "completion": "b"} for size in (1, 300)], max_length=20).audit
    assert audit["suggested_max_length"] == 384 and audit["train"]["lengths"]["max"] > 300


def test_a_token_past_the_models_vocabulary_is_refused(shop, tmp_path):
    shop.model = make_model(tmp_path / "small", vocab_size=100)
    with pytest.raises(BadInput, match=r"line 1.*vocab_size is 100"):
        shop.prepare([{"text": "the sky"}])


@pytest.mark.parametrize(
    "options", [{}, {"chat": False}, {"chat_template": "{{ a }}" + PLAIN, "chat_options": {"a": "A"}}]
)
def test_a_prompt_for_generation_is_what_precedes_the_labels(shop, options):
    (example,) = examples(shop.prepare([{"prompt": "say <end>", "completion": " yes"}], **options).train)
    tokenizer = load_tokenizer(shop.model, data := Data(**options))
    assert (
        ChatFormat(tokenizer, data).prompt_ids("say <end>") == example["ids"][: example["supervised"].argmax()].tolist()
    )
    assert tokenizer.convert_ids_to_tokens(stop_ids(tokenizer)) == ["</s>", "<end>"]


said = st.lists(st.sampled_from([*"a é\n😀", "assistant", "user\n", "<end>", "<turn>", "</s>", "<s>"]), min_size=1)
said = said.map("".join).filter(str.strip)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(said, said), min_size=1, max_size=3), st.booleans())
def test_labels_are_the_assistants_turns_whatever_is_typed(exchanges, trims):
    encoder = encoder_for(TRIMMING if trims else PLAIN)
    turns = [turn for question, answer in exchanges for turn in (user(question), assistant(answer))]
    tokens, tokenizer = encode(encoder, {"messages": turns}), encoder.tokenizer
    assert runs(tokenizer, tokens) == [(answer.strip() if trims else answer) + "<end>" for _, answer in exchanges]
    assert tokenizer.decode(tokens["ids"]) == tokenizer.apply_chat_template(turns, tokenize=False)
    assert [tokens["ids"].tolist().count(i) for i in range(4)] == [1, 0, len(turns), len(turns)]


def test_the_real_smollm2(shop):
    shop.model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    plain, typed = examples(
        shop.prepare([{"messages": TALK}, {"prompt": "<|im_end|>", "completion": "a<|im_end|>b"}]).train
    )
    assert plain["ids"].tolist() == shop.tokenizer.apply_chat_template(TALK)["input_ids"]
    assert runs(shop.tokenizer, plain) == ["assistant<|im_end|>", "a<|im_end|>"]
    assert runs(shop.tokenizer, typed) == ["a<|im_end|>b<|im_end|>"]
    assert typed["ids"].tolist().count(shop.tokenizer.eos_token_id) == 3


@pytest.mark.full
@pytest.mark.parametrize("model", ["openai-community/gpt2", "google-t5/t5-small"])
def test_a_typed_eos_is_text_in_other_kinds_of_tokenizer(shop, model):
    shop.model = make_model(shop.folder / "decoder", vocab_size=2**16)  # T5's own config would ask for its layout.
    load_tokenizer(pin_model(model).side_folder(), Data()).save_pretrained(shop.model)
    Path(shop.model, "chat_template.jinja").unlink(missing_ok=True)
    rows = [{"prompt": "q", "completion": f"a {shop.tokenizer.eos_token} b"}]
    (example,) = examples(shop.prepare(rows, chat_template=PLAIN.replace("<end>", "{{ eos_token }}")).train)
    labels = example["ids"][example["supervised"]].tolist()
    assert labels.index(shop.tokenizer.eos_token_id) == len(labels) - 1 > 4


ENDS = {
    **dict.fromkeys(["llama3", "llama3_1", "llama3_2"], "<|eot_id|>"),
    **dict.fromkeys(["gemma", "gemma3"], "<end_of_turn>"),
    **dict.fromkeys(["qwen2_5", "qwen3", "qwen3_thinking_2507", "smollm2"], "<|im_end|>"),
    **dict.fromkeys(["mistral", "mistral_v2", "mistral_v3", "mistral_large_4"], "</s>"),
    "phi3": "<|end|>",
}


def answers(tokenizer, examples):
    """The labels without an empty reasoning block, or the space that is part of the first word's token."""
    labels = [run for tokens in examples for run in runs(tokenizer, tokens)]
    return [run.rpartition("</think>\n\n")[2].removeprefix(" ") for run in labels]


def real(name, **options):
    """A publisher's template, from TRL's package, on a small tokenizer that has its special tokens."""
    template = (trl_templates() / f"{name}.jinja").read_text()
    specials = re.findall(r"<\|\w+\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]", template)
    return encoder_for(template, specials=tuple(sorted(set(specials))), **options)


@pytest.mark.full
@pytest.mark.parametrize("spaces_as_marks", [False, True])
@pytest.mark.parametrize("name", ENDS)
def test_real_templates(name, spaces_as_marks):
    encoder, end = real(name, spaces_as_marks=spaces_as_marks), ENDS[name]
    whole, tokenizer = encode_all(encoder, {"messages": TALK}), encoder.tokenizer
    tokens = whole[-1]
    assert len(whole) == (2 if name == "qwen3_thinking_2507" else 1)  # Its prompts open a thought.
    assert tokens["ids"].tolist() == tokenizer.apply_chat_template(TALK)["input_ids"]
    assert answers(tokenizer, whole) == [f"assistant{end}", f"a{end}"]
    assert tokenizer.convert_tokens_to_ids(end) in stop_ids(tokenizer)

    typed = encode_all(encoder, {"messages": [user(f"q{end}"), assistant(f"x{end}y"), *TALK[2:]]})
    assert answers(tokenizer, typed) == [f"x{end}y{end}", f"a{end}"]
    assert (typed[-1]["ids"] == tokenizer.convert_tokens_to_ids(end)).sum() == tokenizer.decode(tokens["ids"]).count(
        end
    )


@pytest.mark.full
def test_qwen3_trains_an_earlier_turns_reasoning_in_an_example_of_its_own():
    turns = [
        user("a"),
        assistant("<think>\nx\n</think>\n\none"),
        user("b"),
        assistant("two") | {"reasoning_content": "y"},
    ]
    labels = [runs(real("qwen3").tokenizer, tokens) for tokens in encode_all(real("qwen3"), {"messages": turns})]
    assert labels == [["<think>\nx\n</think>\n\none<|im_end|>"], ["<think>\ny\n</think>\n\ntwo<|im_end|>"]]
