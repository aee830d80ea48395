"""These tokens follow a sampled turn's calls: they hold the results, and open the model's next turn.

They are cut from a short conversation of their own. So an episode's earlier turns are never rendered again,
and it does not matter if the template would rewrite them.
"""

import re

from tpu_engine.data.chat.call_formats import ToolCall
from tpu_engine.data.chat.dialect import BREAK, PROBE_FUNCTION, PROBE_QUESTION, PROBE_TOOLS, REMEDY, any_of
from tpu_engine.data.chat.format import ChatFormat
from tpu_engine.data.chat.renderer import Passage
from tpu_engine.data.conversations.messages import Message
from tpu_engine.data.conversations.tools import FunctionJson
from tpu_engine.data.record import BadRow
from tpu_engine.errors import BadInput

_PROBE_ARGUMENT = "Vv"
_PROBE_RESULT = "Tt"
_NOT_TEXT = re.compile("[\ud800-\udfff\ufdd0-\ufdef]")  # The renderer's own marks are among these.
_TAG = re.compile(r"</?\w+>")


def check_calls_work(chat: ChatFormat) -> None:
    """Refuse a template with which the model could not call a tool, and go on from its result."""
    if not (chat.tokenizer.chat_template and chat.reads_calls):
        raise BadInput(f"the model's chat template has no way to call tools that podtune can read; {REMEDY}")
    end_of_call = chat.encoder.chat.dialect.end_of_call
    if chat.tokenizer.convert_tokens_to_ids(end_of_call) not in chat.stop_ids:
        raise BadInput(f"the chat template ends a call with {end_of_call}, at which the model does not stop; {REMEDY}")
    if _PROBE_RESULT not in _around_result(chat):
        raise BadInput(f"the chat template does not put a tool's result after its call; {REMEDY}")


def result_ids(chat: ChatFormat, calls: list[ToolCall], results: list[str], last_sampled: int) -> list[int]:
    """Return the tokens that follow the turn with these calls. No result can write one of the template's marks."""
    inert = _inert_texts(chat, [call.name for call in calls] + results)
    end, following = _after_calls(chat, inert[: len(calls)], inert[len(calls) :])
    ids = chat.ids_of(Passage(end + following, []))  # Some tokenizers would put a space before plain text.
    end_id = chat.tokenizer.convert_tokens_to_ids(end)
    dialect = chat.encoder.chat.dialect
    is_end_needed = last_sampled != end_id and end == dialect.end_of_call != dialect.end_of_turn
    return ids[ids.index(end_id) + (0 if is_end_needed else 1) :]


def _after_calls(chat: ChatFormat, names: list[str], results: list[str]) -> tuple[str, str]:
    """Return the token with which the template ends the calls, and what it writes from there to the next turn."""
    renderer = chat.encoder.chat
    calls: list[FunctionJson] = []
    answers: list[Message] = []
    for number, (name, result) in enumerate(zip(names, results, strict=True)):
        function = {"name": name, "arguments": {} if number else {"key": _PROBE_ARGUMENT}}
        calls.append({"type": "function", "id": f"call{number:05}", "function": function})
        answers.append({"role": "tool", "name": name, "tool_call_id": calls[-1]["id"], "content": result})
    calling: Message = {"role": "assistant", "content": "", "tool_calls": calls}
    try:
        whole = renderer.text([PROBE_QUESTION, calling, *answers], PROBE_TOOLS, prompt=True)
    except BadRow as error:
        raise BadInput(f"a tool's result cannot be written: {error}") from None
    rest = whole.partition(_PROBE_ARGUMENT)[2]
    end = any_of({renderer.dialect.end_of_call, *renderer.dialect.turn_ends}).search(rest)
    return (end[0], rest[end.end() :]) if end else ("", "")


def _around_result(chat: ChatFormat) -> str:
    return _after_calls(chat, [PROBE_FUNCTION["name"]], [_PROBE_RESULT])[1]


def _inert_texts(chat: ChatFormat, texts: list[str]) -> list[str]:
    """Make each added token in the texts plain text. A tag around results that is plain text anyway gets a space."""
    added = set(chat.tokenizer.get_added_vocab())
    marks = any_of({token for token in added if token.strip() and token in chat.tokenizer.chat_template})
    tags = any_of(set(_TAG.findall(_around_result(chat))) - added)
    inert = []
    for text in texts:
        text = _NOT_TEXT.sub("\ufffd", text)
        text = marks.sub(lambda found: found[0][0] + BREAK + found[0][1:], text)
        inert.append(tags.sub(lambda found: f"< {found[0][1:]}", text))
    return inert
