"""The tokens that follow a turn's calls are those that the template would write, and no result adds a mark."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken

from tests.reference.environment import trl_templates
from tests.tpu_engine.data.chat.test_trl_templates import CALLING, RESULT, TOOLS, tokenizer_for
from tests.tpu_engine.data.workshop import PLAIN, make_tokenizer, user
from tpu_engine.data.chat.call_formats import ToolCall
from tpu_engine.data.chat.format import ChatFormat
from tpu_engine.data.chat.tool_results import check_calls_work, result_ids
from tpu_engine.errors import BadInput
from tpu_engine.recipe.data import Data

CALLS = [ToolCall("tide", {"port": "Leith"})]
QWEN_TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]


def format_of(name, tags=()):
    tokenizer = tokenizer_for((trl_templates() / f"{name}.jinja").read_text())
    tokenizer.add_tokens([AddedToken(tag, special=False) for tag in tags])
    return ChatFormat(tokenizer, Data())


def after_call(chat, result):
    end = chat.tokenizer.convert_tokens_to_ids(chat.encoder.chat.dialect.end_of_call)
    return result_ids(chat, CALLS, [result], end)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "turn", "following"),
    [
        (
            "gemma4_v10",
            '<|tool_call>call:tide{port:<|"|>Leith<|"|>}<tool_call|><|tool_response>',
            'response:tide{value:<|"|>RESULT<|"|>}<tool_response|>',
        ),
        (
            "gptoss",
            ' to=functions.tide<|channel|>commentary json<|message|>{"port": "Leith"}<|call|>',
            '<|start|>functions.tide to=assistant<|channel|>commentary<|message|>"RESULT"<|end|><|start|>assistant',
        ),
    ],
)
def test_a_call_is_read_and_answered(name, turn, following):
    chat = format_of(name)
    check_calls_work(chat)
    prompt = chat.prompt_ids([user("When?")], TOOLS)
    sampled = chat.tokenizer.encode(turn, add_special_tokens=False)
    reply = chat.read(prompt, sampled, TOOLS)
    assert (reply.calls, reply.is_cut) == (CALLS, False)
    ids = result_ids(chat, reply.calls, ["RESULT"], sampled[-1])
    assert ids == chat.tokenizer.encode(following, add_special_tokens=False)
    whole = chat.prompt_ids([user("When?"), CALLING, RESULT], TOOLS)
    assert whole[-len(sampled + ids) :] == sampled + ids


@pytest.mark.full
def test_every_template_that_calls_ends_a_conversation_with_these_tokens():
    working = 0
    for file in sorted(trl_templates().glob("*.jinja")):
        try:
            chat = format_of(file.stem)
            check_calls_work(chat)
        except BadInput:
            continue
        working += 1
        ids = after_call(chat, "RESULT")
        assert chat.prompt_ids([user("When?"), CALLING, RESULT], TOOLS)[-len(ids) :] == ids, file.stem
    assert working > 50


@pytest.mark.full
@pytest.mark.parametrize(("name", "tags"), [("qwen3", QWEN_TAGS), ("qwen3", []), ("gemma4_v10", []), ("gptoss", [])])
def test_a_result_cannot_write_a_mark(name, tags):
    chat = format_of(name, tags)
    added = chat.tokenizer.get_added_vocab()
    hidden = [token[:2] + unseen + token[2:] for token in added for unseen in "\ufdd2\ufdd5\ud800"]

    def marks(result):
        ids = after_call(chat, result)
        return [id for id in ids if id in added.values()], chat.tokenizer.decode(ids).count("</tool_response>")

    @given(st.lists(st.sampled_from([*added, *hidden, *QWEN_TAGS, "a", "\n"]), max_size=4))
    @settings(max_examples=150, derandomize=True, deadline=None)
    def check(pieces):
        found, closings = marks("".join(pieces))
        assert found == plain[0]
        assert closings == plain[1] or tags or name != "qwen3"

    plain = marks("a")
    check()


def test_a_template_without_calls_is_refused():
    with pytest.raises(BadInput, match="no way to call tools"):
        check_calls_work(ChatFormat(make_tokenizer(PLAIN), Data()))
