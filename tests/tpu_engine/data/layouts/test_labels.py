"""Labels on templates with reasoning, with calls that end their own way, and with other oddities."""

import json
from pathlib import Path

import pytest

from tests.tpu_engine.data.chat.test_masks import TALK, TOOL_ROW
from tests.tpu_engine.data.workshop import PLAIN, WITH_TOOLS, assistant, make_model, user
from tpu_engine.data.chat.tokenizer import load_tokenizer, stop_ids
from tpu_engine.errors import BadInput
from tpu_engine.recipe.data import Data

ANSWER_ONLY = "m.content.split('</think>')[-1].lstrip()"
EMPTY_BLOCK = "{% if m.role == 'assistant' and loop.last %}<think>\n\n</think>\n\n{% endif %}{{ " + ANSWER_ONLY + " }}"
CALL_LABEL = 'CALL {"name": "add", "arguments": {"x": 1}}'


def template(body="{{ m.content }}", opening=""):
    return PLAIN.replace("{{ m.content }}", body).replace(
        "assistant\n{% endif %}", f"assistant\n{opening}{{% endif %}}"
    )


def answered(content, **keys):
    return [{"messages": [user("q"), assistant(content) | keys]}]


def notes(shop, rows, **options):
    return "\n".join(shop.prepare(rows, **options).audit["notes"])


@pytest.mark.parametrize(("opening", "label"), [("", "<think>\n\n</think>\n\nok"), ("<think>\n", "\n</think>\n\nok")])
@pytest.mark.parametrize("content", ["ok", "<think>\n\n</think>\n\nok"])
def test_all_after_the_generation_prompt_is_a_label(shop, opening, label, content):
    chosen = template(EMPTY_BLOCK, opening)
    assert shop.labels(answered(content), chat_template=chosen) == [[f"{label}<end>"]]
    assert not notes(shop, answered(content), chat_template=chosen)


@pytest.mark.parametrize("rows", [answered("<think>x</think>ok"), answered("ok", reasoning_content="x")])
def test_the_last_turn_keeps_reasoning_that_the_template_would_cut(shop, rows):
    cutting = template("{{ " + ANSWER_ONLY + " }}", "<think>\n")
    assert shop.labels(rows, chat_template=cutting) == [["x\n</think>\n\nok<end>"]]
    assert shop.labels(rows, {"ignore": ["reasoning"]}, chat_template=cutting) == [["\n</think>\n\nok<end>"]]
    assert not notes(shop, answered("ok"), chat_template=cutting)


def test_reasoning_goes_under_the_templates_own_key_or_is_refused(shop):
    rows = answered("<think>x</think>ok")
    assert shop.labels(rows, chat_template=template("{{ m.thinking }}|{{ m.content }}")) == [["x|ok<end>"]]
    with pytest.raises(BadInput, match=r"drop the reasoning of the last turn.*chatml"):
        shop.prepare(rows, chat_template=template("{{ m.reasoning if m.tool_calls }}{{ m.content }}"))


def test_an_answer_that_only_speaks_of_the_tags_stays_whole(shop):
    text = "Write <think> and </think> around it."
    assert shop.labels(answered(text), chat_template=template("{{ " + ANSWER_ONLY + " }}")) == [[f"{text}<end>"]]


def test_a_turn_ends_with_the_last_of_its_closing_tokens(shop, tmp_path):
    shop.model = make_model(tmp_path / "two", specials=("<turn>", "<end>", "<done>"))
    closing = PLAIN.replace("<end>", "{{ '<done>' if m.role == 'assistant' }}<end>")
    assert shop.labels(answered("ok"), chat_template=closing) == [["ok<done><end>"]]


def test_a_model_may_stop_by_opening_the_next_turn(shop, tmp_path):
    shop.model = make_model(tmp_path / "glm", template=PLAIN.replace("<end>\n", ""))
    Path(shop.model, "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 2]}))
    assert shop.labels([{"messages": TALK}]) == [["assistant<turn>", "a<turn>"]]


def test_a_call_is_trained_up_to_its_own_closing_token(shop):
    own_end = WITH_TOOLS.replace("{% endfor %}<end>", "{% endfor %}{{ '<turn>' if m.tool_calls else '<end>' }}")
    assert shop.labels([TOOL_ROW], chat_template=own_end) == [[f"{CALL_LABEL}<turn>", "two<end>"]]
    tokenizer = load_tokenizer(shop.model, Data(chat_template=own_end))
    assert tokenizer.convert_ids_to_tokens(stop_ids(tokenizer)) == ["</s>", "<end>", "<turn>"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("{{ tools | tojson if tools }}", "{% for t in tools %}{{ t | tojson }}{% endfor %}"),
        ("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"),
        ("m.tool_calls or []", "m.tool_calls or [] if m.content is not string"),
        ("c.function | tojson", """'{"name": "' + c.function.name + '", "arguments": ' + c.function.arguments + '}'"""),
    ],
)
def test_turns_are_spelled_as_the_template_wants_them(shop, old, new):
    labels = shop.labels([TOOL_ROW], chat_template=WITH_TOOLS.replace(old, new))
    assert labels == [[f"{CALL_LABEL}<end>", "two<end>"]]


def test_a_result_that_has_the_templates_wrapper_gets_no_second_one(shop):
    wrapping = WITH_TOOLS.replace(
        "{{ m.content }}", "{{ '<r>' ~ m.content ~ '</r>' if m.role == 'tool' else m.content }}"
    )
    asked, calling, result, answer = TOOL_ROW["messages"]
    wrapped = TOOL_ROW | {"messages": [asked, calling, result | {"content": "<r>\nRESULT\n</r>"}, answer]}
    assert shop.texts([wrapped], chat_template=wrapping) == shop.texts([TOOL_ROW], chat_template=wrapping)
    assert "<r>\nRESULT" in shop.texts([wrapped], chat_template=WITH_TOOLS)[0]


def test_a_system_prompt_that_is_dropped_is_refused_and_one_that_is_forbidden_is_moved(shop):
    rows = [{"messages": TALK[:2], "system": "S"}]
    with pytest.raises(BadInput, match=r"drop the text of turn 1 \(system\).*`mistral`"):
        shop.prepare(rows, chat_template=PLAIN.replace("messages", "messages if m.role != 'system'"))
    forbidding = "{{ raise_exception('No system') if messages[0].role == 'system' }}" + PLAIN
    assert shop.texts(rows, chat_template=forbidding) == [
        "<s><turn>user\nS\n\nhi<end>\n<turn>assistant\nassistant<end>\n"
    ]
    assert "system prompts lead" in notes(shop, rows, chat_template=forbidding)
