"""Every template that TRL ships: a label is what follows the generation prompt, through the stop token."""

import re
from collections import Counter

import jinja2
import pytest

from tests.reference.environment import trl_templates
from tests.tpu_engine.data.chat.test_masks import encode_all
from tests.tpu_engine.data.workshop import assistant, make_tokenizer, runs, user
from tpu_engine.data.chat.tokenizer import stop_ids
from tpu_engine.data.encoding.text import TextEncoder
from tpu_engine.data.record import BadRow
from tpu_engine.errors import BadInput
from tpu_engine.recipe.data import Data

TAG = re.compile(r"<[|｜][^<>\s'\"]+>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]")
CALL = {"type": "function", "id": "call00001", "function": {"name": "tide", "arguments": {"port": "Leith"}}}
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Finds it.", "parameters": PORT}}]
CALLING = assistant("") | {"tool_calls": [CALL]}
RESULT = {"role": "tool", "name": "tide", "tool_call_id": "call00001", "content": "RESULT"}
ROWS = {
    "plain": {"messages": [user("FIRST"), assistant("Early."), user("SECOND"), assistant("At noon.")]},
    "system": {"messages": [{"role": "system", "content": "SYSTEM"}, user("FIRST"), assistant("At noon.")]},
    "reasoning": {"messages": [user("FIRST"), assistant("At noon.") | {"reasoning_content": "By the table."}]},
    "inline": {"messages": [user("FIRST"), assistant("<think>\nBy the table.\n</think>\n\nAt noon.")]},
    "call": {"messages": [user("FIRST"), CALLING], "tools": TOOLS},
    "result": {"messages": [user("FIRST"), CALLING, RESULT, assistant("At noon.")], "tools": TOOLS},
}
SUPPORTED = ("llama3", "mistral", "qwen2", "qwen3", "gemma", "gptoss", "olmo3", "phi", "smollm2", "deepseek_r1")
CURRENT_GEMMA4 = ("gemma4_v5", "gemma4_v10")  # Its earlier revisions cannot write the reasoning of a last turn.
SAID = {"call": ["Leith"], "reasoning": ["By the table.", "At noon."], "inline": ["By the table.", "At noon."]}


def tokenizer_for(template):
    return make_tokenizer(template, specials=tuple(sorted(set(TAG.findall(template)))))


def rendered(tokenizer, messages, tools, **options):
    """By transformers alone. None if the template refuses."""
    try:
        return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **options)
    except (jinja2.TemplateError, TypeError):
        return None


def trl_labels(tokenizer, row, thinking):
    options = {**thinking, "tools": row.get("tools"), "return_assistant_tokens_mask": True}
    found = tokenizer.apply_chat_template(row["messages"], **options)
    pairs = zip(found["input_ids"], found["assistant_masks"], strict=True)
    return tokenizer.decode([token for token, is_label in pairs if is_label])


def check(name, tokenizer, encoder, kind):
    """Returns what became of the conversation."""
    row = ROWS[kind]
    messages, tools = row["messages"], row.get("tools")
    whole = rendered(tokenizer, messages, tools)
    try:
        encoder.chat.notes.clear()
        *earlier, tokens = encode_all(encoder, row)
    except (BadInput, BadRow) as error:
        assert "data.chat_template" in str(error)
        has_tools = whole is not None and "Leith" in whole and "Finds it." in whole
        is_superseded = name.startswith("gemma4") and not name.startswith(CURRENT_GEMMA4)
        lacks_reasoning = is_superseded and kind in ("reasoning", "inline")
        assert not name.startswith(SUPPORTED) or (tools and not has_tools) or lacks_reasoning, error
        return "refused"

    labels, text = runs(tokenizer, tokens), tokenizer.decode(tokens["ids"])
    labels = [run for example in earlier for run in runs(tokenizer, example)] + labels
    assert len(labels) == sum(turn["role"] == "assistant" for turn in messages)
    assert not re.search("FIRST|SECOND|SYSTEM|RESULT|Finds it", "".join(labels))
    assert all(said in labels[-1] for said in SAID.get(kind, ["At noon."]))
    stops = (*tokenizer.convert_ids_to_tokens(stop_ids(tokenizer)), encoder.chat.end_of_turn)
    assert all(label.endswith(stops) for label in labels) and not any(stop in labels[-1][:-1] for stop in stops)

    switch = encoder.chat.dialect.thinking_switch if kind in ("reasoning", "inline") else None
    thinking = {switch: True} if switch else {}
    prompt = rendered(tokenizer, messages[:-1], tools, add_generation_prompt=True, **thinking)
    last = "RESULT" if kind == "result" else messages[-2]["content"]
    if prompt and last in prompt:
        assert text.startswith(prompt)
        assert text.removeprefix(prompt).lstrip(" ").startswith(labels[-1].lstrip(" "))
    is_as_written = not prompt or (whole or "").startswith(prompt)
    if whole and "FIRST" in whole and kind in ("plain", "system", "call", "result") and is_as_written:
        assert text == whole
    if name.endswith("_training.jinja") and text == whole and len(labels) == 1:
        # TRL's masks also take in what follows the stop token and, on some, the end of the generation prompt.
        before, found, after = trl_labels(tokenizer, row, thinking).partition(labels[-1].strip())
        assert found and after.strip() in ("", "</s>") and prompt.rstrip().endswith(before.rstrip())
        return "as TRL"
    return "right"


@pytest.mark.full
def test_labels_are_right_or_the_template_is_refused_with_a_remedy():
    outcomes, wrong = Counter(), []
    for file in sorted(trl_templates().glob("*.jinja")):
        tokenizer = tokenizer_for(file.read_text())
        encoder = TextEncoder(tokenizer, Data())
        for kind in ROWS:
            try:
                outcomes[check(file.name, tokenizer, encoder, kind)] += 1
            except AssertionError as error:
                wrong.append(f"{file.name}, {kind}: {str(error)[:300]}")
    print(outcomes)
    assert not wrong, "\n".join(wrong)
    assert outcomes["as TRL"] > 200 and outcomes["refused"] < outcomes.total() / 5


@pytest.mark.full
@pytest.mark.timeout(60)
def test_an_answer_that_is_only_a_reasoning_tag_is_dropped():
    encoder = TextEncoder(tokenizer_for((trl_templates() / "muse_glimmer.jinja").read_text()), Data())
    with pytest.raises(BadRow, match="turn 2 is empty as the chat template writes it"):
        encode_all(encoder, {"messages": [user("FIRST"), assistant("</think>")]})
