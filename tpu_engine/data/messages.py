"""Conversations in OpenAI's, ShareGPT's and transcript form, made into the messages that chat templates read."""

import json
import os
import re
from typing import Any

from tpu_engine.data.record import BadRow

Turn = dict[str, Any]

SPEAKERS = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
}
_TRANSCRIPT = re.compile(r"\s*(?:(?:### )?System:.*?\n)?(?:### )?Human:.*?(?:\n|### )Assistant:", re.DOTALL)


def as_text(value: Any, name: str) -> str:
    """A number in a text column is the text that it was written as."""
    if isinstance(value, str):
        return value
    if isinstance(value, list | dict | bytes):
        raise BadRow("not_text", f"{name} is a {type(value).__name__}, not text")
    return "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)


def unpacked(value: Any, name: str) -> Any:
    """Tables, and some data sets, hold lists and objects as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadRow("bad_messages", f"{name} is text, and not JSON: {value[:60]!r}") from None


def shared_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (these are not paths)


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and _TRANSCRIPT.match(value) is not None


def as_turns(value: Any, name: str) -> list[Turn]:
    if is_transcript(value):
        # Where blank lines part the turns, a "Human:" after a single line break is something that was said.
        gap = "### " if value.lstrip().startswith("### ") else "\n\n" if "\n\nAssistant:" in value else "\n"
        _, *parts = re.split(rf"(?:^(?:### )?System(?=:)|(?:^|{gap})(Human|Assistant)):", value.strip())
        value = [
            {"role": who or "system", "content": said.strip()} for who, said in zip(*[iter(parts)] * 2, strict=True)
        ]
    value = unpacked(value, name)
    listed = value if isinstance(value, list) else [value]
    return [_turn(unpacked(message, name), f"{name}[{i}]") for i, message in enumerate(listed)]


def as_tools(value: Any) -> list[dict[str, Any]] | None:
    listed = unpacked(value or None, "tools") or []
    functions = [_function(tool, "tools") for tool in (listed if isinstance(listed, list) else [listed])]
    return [{"type": "function", "function": function} for function in functions] or None


def _turn(message: Any, name: str) -> Turn:
    if not isinstance(message, dict):
        raise BadRow("bad_messages", f"{name} is not an object with a role and content")
    message = {key.strip().lower(): value for key, value in message.items() if value is not None}
    speaker = str(message.get("role", message.get("from"))).strip().lower()
    if speaker not in SPEAKERS:
        raise BadRow("unknown_role", f"{name} has the role {speaker!r}, not system, user, assistant or tool")
    content = message.get("content", message.get("value"))
    calls = message.get("tool_calls") or message.get("function_call")
    if speaker == "function_call":
        content, calls = "", content
    elif SPEAKERS[speaker] == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    elif content is None and not calls:
        raise BadRow("bad_messages", f"{name} has no content")
    turn: Turn = {"role": SPEAKERS[speaker], "content": _content(content, name)}
    if calls:
        calls = unpacked(calls, name)
        turn["tool_calls"] = [_call(call, name) for call in (calls if isinstance(calls, list) else [calls])]
    if reasoning := message.get("reasoning_content") or message.get("reasoning") or message.get("thinking"):
        turn["reasoning_content"] = as_text(reasoning, name)
    if message.get("weight") == 0:  # OpenAI's way to keep a turn as context only.
        turn["weight"] = 0
    return turn | {key: as_text(message[key], name) for key in ("name", "tool_call_id") if key in message}


def _content(content: Any, name: str) -> str:
    if not isinstance(content, list):
        return as_text(content, name)
    parts = [part if isinstance(part, dict) else {"text": part} for part in content]
    if other := [part for part in parts if part.get("text") is None]:
        raise BadRow("not_text", f"{name} has a part of type {other[0].get('type')!r}, and only text is read")
    return "".join(as_text(part["text"], name) for part in parts)


def _function(entry: Any, name: str) -> dict[str, Any]:
    entry = unpacked(entry, name)
    function = entry.get("function") or entry if isinstance(entry, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("bad_messages", f"{name} has a function without a name")
    return function


def _call(call: Any, name: str) -> dict[str, Any]:
    call = unpacked(call, name)
    function = _function(call, name)
    # OpenAI's arguments are JSON text, which most templates would quote a second time.
    arguments = unpacked(function.get("arguments") or function.get("parameters") or {}, f"arguments in {name}")
    made = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return made | ({"id": call["id"]} if call.get("id") else {})
