"""Conversations in OpenAI's, ShareGPT's and transcript form, made into the messages that chat templates read."""

import json
import os
import re
from typing import Any

from tpu_engine.data.record import BadRow

Message = dict[str, Any]
"""One message of a conversation, as chat templates read it."""
FunctionJson = dict[str, Any]
"""A tool or a call of one, in OpenAI's form."""

SPEAKERS = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
}
_TRANSCRIPT = re.compile(r"\s*(?:(?:### )?System:.*?\n)?(?:### )?Human:.*?(?:\n|### )Assistant:", re.DOTALL)


def as_text(value: Any, name: str) -> str:
    """A cell as text. A number is the text that it was written as."""
    if isinstance(value, str):
        return value
    if isinstance(value, list | dict | bytes):
        raise BadRow("not_text", f"{name} is a {type(value).__name__}, not text")
    if value is None:
        return ""
    return json.dumps(value) if isinstance(value, bool) else str(value)


def unpacked(value: Any, name: str) -> Any:
    """The value, parsed if it is JSON text. Tables, and some data sets, hold lists and objects in that way."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadRow("bad_messages", f"{name} is text, and not JSON: {value[:60]!r}") from None


def shared_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (these are not paths)


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and _TRANSCRIPT.match(value) is not None


def as_messages(value: Any, name: str) -> list[Message]:
    if is_transcript(value):
        value = _split_transcript(value)
    listed = _as_list(unpacked(value, name))
    return [_message(unpacked(message, name), f"{name}[{i}]") for i, message in enumerate(listed)]


def as_tools(value: Any) -> list[FunctionJson] | None:
    listed = _as_list(unpacked(value or None, "tools") or [])
    return [{"type": "function", "function": _function(tool, "tools")} for tool in listed] or None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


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


def _message(message: Any, name: str) -> Message:
    if not isinstance(message, dict):
        raise BadRow("bad_messages", f"{name} is not an object with a role and content")
    message = {key.strip().lower(): value for key, value in message.items() if value is not None}
    speaker = str(message.get("role", message.get("from"))).strip().lower()
    if speaker not in SPEAKERS:
        raise BadRow("unknown_role", f"{name} has the role {speaker!r}, not system, user, assistant or tool")
    content = message.get("content", message.get("value"))
    calls = message.get("tool_calls") or message.get("function_call")
    if speaker == "function_call":
        calls = content
        content = ""
    elif SPEAKERS[speaker] == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    elif content is None and not calls:
        raise BadRow("bad_messages", f"{name} has no content")
    made: Message = {"role": SPEAKERS[speaker], "content": _content(content, name)}
    if calls:
        made["tool_calls"] = [_call(call, name) for call in _as_list(unpacked(calls, name))]
    if reasoning := message.get("reasoning_content") or message.get("reasoning") or message.get("thinking"):
        made["reasoning_content"] = as_text(reasoning, name)
    if message.get("weight") == 0:  # OpenAI's way to keep a turn as context only.
        made["weight"] = 0
    return made | {key: as_text(message[key], name) for key in ("name", "tool_call_id") if key in message}


def _content(content: Any, name: str) -> str:
    if not isinstance(content, list):
        return as_text(content, name)
    parts = [part if isinstance(part, dict) else {"text": part} for part in content]
    if other := [part for part in parts if part.get("text") is None]:
        raise BadRow("not_text", f"{name} has a part of type {other[0].get('type')!r}, and only text is read")
    return "".join(as_text(part["text"], name) for part in parts)


def _function(entry: Any, name: str) -> FunctionJson:
    entry = unpacked(entry, name)
    function = (entry.get("function") or entry) if isinstance(entry, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("bad_messages", f"{name} has a function without a name")
    return function


def _call(call: Any, name: str) -> FunctionJson:
    call = unpacked(call, name)
    function = _function(call, name)
    # OpenAI's arguments are JSON text, which most templates would quote a second time.
    arguments = unpacked(function.get("arguments") or function.get("parameters") or {}, f"arguments in {name}")
    made = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    if call.get("id"):
        made["id"] = call["id"]
    return made
