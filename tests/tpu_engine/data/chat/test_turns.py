"""A turn is trained as it will be prompted, in the model's own format."""

import json
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tasks.checks.pinning import pin_recipe
from tests import tiny
from tests.tpu_engine.data.chat.test_masks import encode
from tests.tpu_engine.data.layouts.test_labels import answered, notes, template
from tests.tpu_engine.data.workshop import PLAIN, assistant, examples, make_model, user
from tpu_engine.data.chat.format import ChatFormat
from tpu_engine.data.chat.tokenizer import load_tokenizer
from tpu_engine.data.encoding.example_types import SINGLE
from tpu_engine.data.encoding.text import TextEncoder
from tpu_engine.data.preparation import prepare
from tpu_engine.errors import BadInput
from tpu_engine.recipe import load_recipe
from tpu_engine.recipe.data import Data

TOOLS = [{"name": "tide", "description": "Tides.", "parameters": {"type": "object", "properties": {}}}]
THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
# A call ends in <call>, the last answer in </s> and an earlier one in <end>. A turn has one call, and no text with it.
CHANNELS = (
    "{{ tools | tojson if tools }}{% for m in messages %}<turn>{{ m.role }}\n"
    "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}<call>"
    "{% else %}{{ m.content }}{{ '</s>' if loop.last and m.role == 'assistant' else '<end>' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
# A turn's text comes after the results of its calls, and the next turn of the assistant's goes straight on.
TEXT_LAST = (
    "{{ tools | tojson if tools }}{% for m in messages if m.role != 'tool' %}"
    "{% if loop.first or m.role != loop.previtem.role %}<turn>{{ m.role }}\n{% endif %}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}<call>"
    "{% for r in messages if r.tool_call_id == c.id %}[{{ r.content }}]{% endfor %}{% endfor %}"
    "{{ m.content }}{{ '' if m.tool_calls else '<end>' }}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}<turn>assistant\n{% endif %}"
)


def calling(*ports, content=""):
    calls = [{"id": port, "function": {"name": "tide", "arguments": {"port": port}}} for port in ports]
    return assistant(content) | {"tool_calls": calls}


def result(port):
    return {"role": "tool", "tool_call_id": port, "content": f"tide at {port}"}


def call_label(port):
    return json.dumps({"name": "tide", "arguments": {"port": port}}) + "<call>"


@pytest.fixture
def agent(shop, tmp_path):
    shop.model = make_model(tmp_path / "agent", specials=("<turn>", "<end>", "<call>"))
    return shop


def test_an_answer_follows_the_empty_thought_that_its_prompt_has(shop):
    prefilling = template(THOUGHT, "<think></think>")
    rows = [{"messages": [user("a"), assistant("one"), user("b"), assistant("two")]}]
    assert shop.texts(rows, chat_template=prefilling) == [
        "<s><turn>user\na<end>\n<turn>assistant\none<end>\n<turn>user\nb<end>\n<turn>assistant\n<think></think>two<end>\n",
        "<s><turn>user\na<end>\n<turn>assistant\n<think></think>one<end>\n",
    ]
    assert shop.labels(rows, chat_template=prefilling) == [["two<end>"], ["one<end>"]]
    assert not notes(shop, rows, chat_template=prefilling)


def test_reasoning_switches_the_templates_thinking_on_or_is_refused(shop):
    switched = template(THOUGHT, "{{ '<think>' if enable_thinking else '<think></think>' }}")
    rows = answered("ok", reasoning_content="x")
    assert shop.labels(rows + answered("no"), chat_template=switched) == [["x</think>ok<end>"], ["no<end>"]]
    assert shop.prepare(rows, chat_template=switched).audit["thinking_switch"] == "enable_thinking"
    assert "thinking_switch" not in shop.prepare(rows + answered("no"), chat_template=switched).audit
    with pytest.raises(BadInput, match="prompts for an answer without any"):
        shop.prepare(rows, chat_template=switched, chat_options={"enable_thinking": False})


def test_a_run_whose_answers_all_have_reasoning_is_prompted_with_thinking_on(tmp_path):
    switched = tiny.TEMPLATE.replace("{{ m.content }}", THOUGHT).replace(
        "assistant\n{% endif %}", "assistant\n{{ '<think>' if enable_thinking else '<think></think>' }}{% endif %}"
    )
    recipe = tiny.write_project(tmp_path, data={"chat_template": switched, "chat_options": {"motto": "Go"}, "eval": []})

    def chosen(rows):
        tiny.write_rows(tmp_path / "train.jsonl", rows)
        pinned = pin_recipe(load_recipe(recipe))
        data = pinned.job(prepare(pinned.recipe, pinned.model, SINGLE)).recipe.data
        tokenizer = load_tokenizer(pinned.model.side_folder(), data)
        prompt = tokenizer.decode(ChatFormat(tokenizer, data).prompt_ids("q"))
        return data.chat_options, prompt.partition("assistant\n")[2]

    reasoned = answered("ok", reasoning_content="x")
    assert chosen(reasoned) == ({"motto": "Go", "enable_thinking": True}, "<think>")
    assert chosen(reasoned + answered("no")) == ({"motto": "Go"}, "<think></think>")


def test_a_reward_model_reads_a_conversation_as_the_template_writes_it(shop):
    rows = [{"prompt": "q", "chosen": "yes", "rejected": "no"}]
    prefilling = template(opening="<think></think>")
    assert "<think></think>yes" in shop.texts(rows, top={"method": "dpo"}, chat_template=prefilling)[0]
    assert "think" not in shop.texts(rows, top={"method": "reward"}, chat_template=prefilling)[0]


def test_no_token_lies_across_the_line_break_that_ends_a_prompt():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: i for i, token in enumerate([*alphabet, "ĊĊ"])}
    backend = Tokenizer(models.BPE(vocabulary, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<turn>", "<end>"])
    thinking = template("{{ '<think>\n\n</think>' if m.role == 'assistant' }}{{ m.content }}", "<think>\n")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=thinking)
    tokens = encode(TextEncoder(tokenizer, Data()), answered("ok")[0])
    assert tokens["ids"][: tokens["supervised"].argmax()].tolist() == ChatFormat(tokenizer, Data()).prompt_ids("q")
    assert tokenizer.decode(tokens["ids"][tokens["supervised"]]) == "\n</think>ok<end>"


def test_no_turn_is_trained_to_end_with_a_token_that_stops_nothing(agent):
    rows = [{"messages": [user("a"), assistant("ok"), user("b"), assistant("no")]}]
    assert agent.labels(rows, chat_template=CHANNELS) == [["no</s>"], ["ok</s>"]]
    Path(agent.model, "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 3]}))
    assert agent.labels(rows, chat_template=CHANNELS) == [["ok<end>", "no</s>"]]


def test_an_end_of_turn_that_is_no_token_is_refused(shop):
    with pytest.raises(BadInput, match=r"ends turns with <\|im_end\|>.*model.add_tokens"):
        shop.prepare(answered("ok"), chat_template="chatml")


def test_several_calls_become_a_call_a_turn_each_with_its_result(agent):
    turns = [user("q"), calling("A", "B", content="Let me look."), result("B"), result("A"), assistant("ok")]
    rows = [{"messages": turns, "tools": TOOLS}]
    assert agent.labels(rows, chat_template=CHANNELS) == [[call_label("A"), call_label("B"), "ok</s>"]]
    (text,) = agent.texts(rows, chat_template=CHANNELS)
    assert text.index("tide at A") < text.index(call_label("B")) < text.index("tide at B")
    assert "1 calls are trained without the text beside them" in notes(agent, rows, chat_template=CHANNELS)


def test_text_that_the_template_writes_after_a_result_is_trained_there(agent):
    rows = [{"messages": [user("q"), calling("A", content="Look."), result("A"), assistant("ok")], "tools": TOOLS}]
    assert agent.labels(rows, chat_template=TEXT_LAST) == [[call_label("A"), "Look.ok<end>"]]
    assert agent.texts(rows, chat_template=TEXT_LAST)[0].endswith("<call>[tide at A]Look.ok<end>")


@pytest.mark.parametrize(("chat_template", "has_bos"), [(PLAIN, True), (PLAIN.replace("<turn>", "<s>"), False)])
def test_raw_text_gets_the_bos_that_only_the_template_adds(shop, tmp_path, chat_template, has_bos):
    shop.model = make_model(tmp_path / "bare", template=chat_template)
    file = Path(shop.model, "tokenizer.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"post_processor": None}))
    assert shop.texts([{"text": "so"}]) == ["<s>so</s>" if has_bos else "so</s>"]
    (example,) = examples(shop.prepare([{"prompt": "the", "completion": " sky"}], chat=False).train)
    prompt = ChatFormat(shop.tokenizer, Data(chat=False)).prompt_ids("the")
    assert prompt == example["ids"][: example["supervised"].argmax()].tolist()
