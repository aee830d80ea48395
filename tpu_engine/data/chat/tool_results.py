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
from tpu_engine.data.record import BadRow
from tpu_engine.errors import BadInput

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
    if _PROBE_RESULT not in _text_after_calls(chat, [ToolCall(**PROBE_FUNCTION)], [_PROBE_RESULT]):
        raise BadInput(f"the chat template does not put a tool's result after its call; {REMEDY}")


def result_ids(chat: ChatFormat, calls: list[ToolCall], results: list[str], last_sampled: int) -> list[int]:
    """Return the tokens that follow the turn with these calls. No result can write one of the template's marks."""
    inert = _inert_texts(chat, [call.name for call in calls] + results)
    named = [ToolCall(name, {}) for name in inert[: len(calls)]]
    ids = chat.ids_of(Passage(_text_after_calls(chat, named, inert[len(calls) :]), []))
    end_of_call = chat.tokenizer.convert_tokens_to_ids(chat.encoder.chat.dialect.end_of_call)
    first = ids.index(end_of_call)
    return ids[first + 1 :] if last_sampled == end_of_call else ids[first:]


def _text_after_calls(chat: ChatFormat, calls: list[ToolCall], results: list[str]) -> str:
    """Return what the template writes from the token that ends the calls, up to the next turn's start."""
    renderer = chat.encoder.chat
    ids = [f"call{number:05}" for number in range(len(calls))]
    entries = [{"type": "function", "id": id, "function": call._asdict()} for id, call in zip(ids, calls, strict=True)]
    calling: list[Message] = [PROBE_QUESTION, {"role": "assistant", "content": "", "tool_calls": entries}]
    answers: list[Message] = [
        {"role": "tool", "name": call.name, "tool_call_id": id, "content": result}
        for id, call, result in zip(ids, calls, results, strict=True)
    ]
    end = renderer.dialect.end_of_call
    try:
        ends_before = renderer.text([*calling[:1]], PROBE_TOOLS, prompt=True).count(end)
        whole = renderer.text([*calling, *answers], PROBE_TOOLS, prompt=True)
    except BadRow as error:
        raise BadInput(f"a tool's result cannot be written: {error}") from None
    return end + whole.split(end, ends_before + 1)[-1]


def _inert_texts(chat: ChatFormat, texts: list[str]) -> list[str]:
    """Make each added token in the texts plain text. A tag around results that is plain text anyway gets a space."""
    added = set(chat.tokenizer.get_added_vocab())
    marks = any_of({token for token in added if token.strip() and token in chat.tokenizer.chat_template})
    around = _text_after_calls(chat, [ToolCall(**PROBE_FUNCTION)], [_PROBE_RESULT])
    tags = any_of(set(_TAG.findall(around)) - added)
    inert = []
    for text in texts:
        text = _NOT_TEXT.sub("\ufffd", text)
        text = marks.sub(lambda found: found[0][0] + BREAK + found[0][1:], text)
        inert.append(tags.sub(lambda found: f"< {found[0][1:]}", text))
    return inert
