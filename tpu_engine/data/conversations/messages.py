"""Convert conversations, in any provider's format or as transcripts, into the messages that chat templates read."""

import os
import re
from typing import Any, NamedTuple

from tpu_engine.data.columns import as_list, as_text, from_json
from tpu_engine.data.conversations.fields import Fields, KeyLog
from tpu_engine.data.conversations.tools import as_call, result_text
from tpu_engine.data.conversations.training_keys import REASONING, is_trained
from tpu_engine.data.conversations.turn_content import ToolResult, TurnContent, mixed_flags, reasoning_of_item
from tpu_engine.data.record import BadRow

Message = dict[str, Any]
"""A message is one entry of a conversation, as chat templates read it."""

CALLERS = ("function_call", "tool_call")  # Their content is the call.
SPEAKERS = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", *CALLERS), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
# Each type of item in OpenAI's Responses API always has this key.
_ITEM_KEYS = {"message": "role", "reasoning": "summary", "function_call": "call_id", "function_call_output": "call_id"}
_ITEM_TYPES = tuple(_ITEM_KEYS)
_CHANNELS = ("analysis", "commentary", "final")  # These are gpt-oss's. Any other `channel` is the user's own.
_TRANSCRIPT = re.compile(r"\s*(?:(?:### )?System:.*?\n)?(?:### )?Human:.*?(?:\n|### )Assistant:", re.DOTALL)


class _Piece(NamedTuple):
    """A piece is what one entry of a conversation gives. Items and channels spread a turn over several entries."""

    message: Message
    place: str
    is_reasoning: bool = False
    """This is true of reasoning alone, which belongs to the assistant's next entry."""
    is_call: bool = False
    """This is true of a call alone, which belongs to the assistant's entry before it."""


def shared_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (these are not paths)


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and _TRANSCRIPT.match(value) is not None


def holds_items(value: Any) -> bool:
    """Return whether the value is a list with an item of OpenAI's Responses API in it."""
    objects = [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
    return any(item.get("type") in _ITEM_TYPES and item.get(_ITEM_KEYS[item["type"]]) is not None for item in objects)


def as_messages(value: Any, name: str, log: KeyLog | None = None) -> list[Message]:
    """Read the conversation in the column `name`. `log` gains the keys that were not used."""
    if is_transcript(value):
        value = _split_transcript(value)
    log = log or KeyLog()
    pieces = []
    for i, turn in enumerate(as_list(from_json(value, name))):
        place = f"{name}[{i}]"
        turn = from_json(turn, place)
        if not isinstance(turn, dict):
            raise BadRow("bad_messages", f"{place} is not an object with a role and content")
        if _is_plain(turn):
            pieces.append(_Piece({"role": turn["role"], "content": turn["content"]}, place))
        else:
            pieces += _pieces(Fields(turn, place, log))
    messages = _joined(pieces)
    if any(map(log.ignores_inside, REASONING)):
        messages = [_without_reasoning(message) for message in messages]
    return messages


def split_reasoning(turn: Message) -> Message:
    """Move a leading `<think>` block from a turn's content to `reasoning_content`. The block may lack its opening."""
    if turn["role"] != "assistant" or "reasoning_content" in turn:
        return turn
    block, closing, answer = turn["content"].partition("</think>")
    reasoning = block.lstrip().removeprefix("<think>")
    if not closing or "<think>" in reasoning:
        return turn
    return turn | {"reasoning_content": reasoning.strip("\n"), "content": answer.lstrip("\n")}


def _without_reasoning(turn: Message) -> Message:
    return {key: value for key, value in split_reasoning(turn).items() if key != "reasoning_content"}


def system_text(value: Any, log: KeyLog) -> str:
    """Return the text of a `system` column, which may hold Anthropic's or Bedrock's blocks, or Gemini's parts."""
    if not isinstance(value, list | dict):
        return as_text(value, "system")
    turn = value if isinstance(value, dict) and not {"parts", "content"}.isdisjoint(value) else {"parts": value}
    return "".join(message["content"] for message in _read(Fields({**turn, "role": "system"}, "system", log)))


def _is_plain(turn: dict[str, Any]) -> bool:
    """Return whether a turn is a role and text and no more, as most are."""
    return len(turn) == 2 and isinstance(turn.get("content"), str) and turn.get("role") in ("user", "assistant")


def _split_transcript(text: str) -> list[Message]:
    if text.lstrip().startswith("### "):
        gap = "### "
    elif "\n\nAssistant:" in text:
        gap = "\n\n"  # Then a "Human:" after a single line break is something that was said.
    else:
        gap = "\n"
    pieces = re.split(rf"(?:^(?:### )?System(?=:)|(?:^|{gap})(Human|Assistant)):", text.strip())
    speakers = pieces[1::2]
    texts = pieces[2::2]
    return [{"role": who or "system", "content": said.strip()} for who, said in zip(speakers, texts, strict=True)]


def _pieces(entry: Fields) -> list[_Piece]:
    kind = entry.take("type") if entry.peek("type") in _ITEM_TYPES else None
    has_role = entry.has("role") or entry.has("from")
    if kind in ("reasoning", "function_call") and not (has_role and entry.has("content")):
        return [_item(entry, kind)]
    if kind == "function_call_output" and entry.has("output"):
        entry.take("role")
        result = ToolResult(result_text(entry.take("output"), entry.place), entry.take("name"), entry.take("callid"))
        entry.report_unused()
        return [_Piece(_result_message(result, entry.place), entry.place)]
    if entry.has("type") and not (has_role or entry.has("parts")):
        problem = f"is an item of type {entry.take('type')!r:.60}, and only these are read: {', '.join(_ITEM_TYPES)}"
        raise BadRow("unknown_role", f"{entry.place} {problem}")
    if entry.peek("channel") in _CHANNELS and not entry.log.ignores_inside("channel"):
        return _in_channel(entry)
    return [_Piece(message, entry.place) for message in _read(entry)]


def _item(item: Fields, kind: str) -> _Piece:
    """Read an item of the Responses API that is the assistant's reasoning or call."""
    message: Message = {"role": "assistant", "content": ""}
    if is_trained(item, "assistant") is False:
        message["weight"] = 0
    item.take("role")
    item.take("status")
    if kind == "function_call":
        return _Piece(message | {"tool_calls": [as_call(item)]}, item.place, is_call=True)
    message["reasoning_content"] = reasoning_of_item(item)
    item.report_unused()
    return _Piece(message, item.place, is_reasoning=True)


def _in_channel(entry: Fields) -> list[_Piece]:
    """Read a message with one of gpt-oss's channels.

    The assistant's is a call if it has a recipient, and reasoning if its channel is `analysis`.
    """
    channel = entry.take("channel")
    recipient = as_text(entry.take("recipient", "to"), entry.place)
    *results, message = _read(entry)
    piece = _Piece(message, entry.place)
    if message["role"] == "tool" and "name" in message:
        message["name"] = message["name"].removeprefix("functions.")
    elif message["role"] == "assistant" and recipient not in ("", "all", "user") and "tool_calls" not in message:
        call = {"name": recipient.removeprefix("functions."), "arguments": message["content"]}
        message |= {"content": "", "tool_calls": [as_call(entry.inner(call, "content"))]}
        piece = piece._replace(is_call=True)
    elif message["role"] == "assistant" and channel == "analysis":
        reasoning = _all_reasoning(message, {"reasoning_content": message["content"]})
        message |= {"content": "", "reasoning_content": reasoning}
        piece = piece._replace(is_reasoning="tool_calls" not in message)
    elif "tool_calls" in message and not message["content"]:
        piece = piece._replace(is_call=True)
    return [*(_Piece(result, entry.place) for result in results), piece]


def _joined(pieces: list[_Piece]) -> list[Message]:
    """Return the pieces as messages, with the pieces of each assistant's turn merged into one."""
    messages: list[Message] = []
    follows_reasoning = False
    for piece in pieces:
        if piece.is_reasoning and not piece.message["reasoning_content"]:  # It is encrypted, and has no summary.
            continue
        is_same_speaker = bool(messages) and messages[-1]["role"] == piece.message["role"] == "assistant"
        if is_same_speaker and (follows_reasoning or piece.is_call):
            messages[-1] = _merged(messages[-1], piece)
        else:
            messages.append(piece.message)
        follows_reasoning = piece.is_reasoning
    return messages


def _merged(turn: Message, piece: _Piece) -> Message:
    more = piece.message
    if turn.get("weight") != more.get("weight"):
        raise mixed_flags(f"the turn of {piece.place}")
    merged = turn | more | {"content": turn["content"] + more["content"]}
    if reasoning := _all_reasoning(turn, more):
        merged["reasoning_content"] = reasoning
    if calls := [*turn.get("tool_calls", ()), *more.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return merged


def _all_reasoning(*messages: Message) -> str:
    """Join the reasoning of the messages, with a paragraph for each."""
    return "\n\n".join(filter(None, (message.get("reasoning_content") for message in messages)))


def _read(turn: Fields) -> list[Message]:
    """Return a message for each tool result that the turn holds, and then the turn's own."""
    speaker = str(turn.take("role", "from")).strip().lower()
    if speaker == "none" and turn.has("parts"):  # That is Gemini's default.
        speaker = "user"
    if speaker not in SPEAKERS:
        raise BadRow("unknown_role", f"{turn.place} has the role {speaker!r}, not system, user, assistant or tool")
    content = _content(turn, speaker)
    if content.calls and content.role != "assistant":
        raise BadRow("bad_messages", f"{turn.place} calls a tool, and is not the assistant's")

    message: Message = {"role": content.role, "content": content.text}
    if content.calls:
        message["tool_calls"] = content.calls
    if content.reasoning:
        message["reasoning_content"] = content.reasoning
    if not content.is_trained(turn):  # A weight of 0 is OpenAI's way to keep a turn as context only.
        message["weight"] = 0
    message |= _result_keys(turn.take("name"), turn.take("toolcallid", "tooluseid", "callid"), turn.place)
    turn.report_unused()

    results = [_result_message(result, turn.place) for result in content.results]
    return [*results, message] if content.text or content.calls or not results else results


def _content(turn: Fields, speaker: str) -> TurnContent:
    content = TurnContent(SPEAKERS[speaker])
    key = "parts" if turn.has("parts") and not turn.has("content") else "content"
    said = as_list(turn.take("parts")) if key == "parts" else turn.take("content", "value", "text", "refusal")
    calls = turn.take("toolcalls", "functioncall")
    if said is None and not calls:
        raise BadRow("bad_messages", f"{turn.place} has no content")
    if speaker in CALLERS:
        calls = said or calls
    elif content.role == "tool" and key == "content" and not _has_result_blocks(said):
        content.text = result_text(said, turn.place)
    else:
        content.add_content(said, turn, key)
    if calls:
        content.add_calls(calls, turn)
    if not content.reasoning:
        content.reasoning = as_text(turn.take(*REASONING) or None, turn.place)
    return content


def _has_result_blocks(said: Any) -> bool:
    return any(isinstance(part, dict) and part.get("type") == "tool_result" for part in as_list(said))


def _result_message(result: ToolResult, place: str) -> Message:
    return {"role": "tool", "content": result.text} | _result_keys(result.name, result.call_id, place)


def _result_keys(name: Any, call_id: Any, place: str) -> Message:
    given = {"name": name, "tool_call_id": call_id}
    return {key: as_text(value, place) for key, value in given.items() if value is not None}
