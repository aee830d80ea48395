"""Put numbered marks in a conversation's messages, to find its turns in what a chat template writes."""

import itertools
import re
from dataclasses import dataclass

from tpu_engine.data.chat.dialect import REMEDY
from tpu_engine.data.conversations.messages import Message
from tpu_engine.data.conversations.tools import FunctionJson
from tpu_engine.errors import BadInput

# Unicode sets these code points aside for a program's own use.
MARK = re.compile("\ufdd0(\\w+)\ufdd1")


@dataclass(frozen=True, slots=True)
class Rendering:
    """A rendering is a conversation's text without its marks, and the positions that the marks had."""

    text: str
    at: dict[str, int]  # This maps each mark's name to its position in the text.


def without_marks(marked: str) -> Rendering:
    pieces = MARK.split(marked)
    stretches = pieces[::2]
    names = pieces[1::2]
    at: dict[str, int] = {}
    for name, place in zip(names, itertools.accumulate(map(len, stretches)), strict=False):
        at.setdefault(name, place)  # A call's name may come again, with its result.
    return Rendering("".join(stretches), at)


def marks_of(turn: Message, i: int) -> list[str]:
    """Return the names of the marks that any faithful rendering of turn `i` holds."""
    calls = [f"call{i}_{n}" for n in range(len(turn.get("tool_calls", ())))]
    return [f"end{i}", *calls] if turn["content"].strip() else calls


def with_marked_name(entry: FunctionJson, mark: str) -> FunctionJson:
    return {**entry, "function": {**entry["function"], "name": f"{entry['function']['name']}\ufdd0{mark}\ufdd1"}}


def with_marks(turn: Message, i: int) -> Message:
    """Return a copy of turn `i` with a mark after its text, and after the name of each of its calls.

    The text's mark goes before any trailing whitespace, so that a template trims the same as without it.
    """
    content = turn["content"]
    turn = dict(turn)
    if core := content.strip():
        turn["content"] = content.replace(core, f"{core}\ufdd0end{i}\ufdd1", 1)
    if "tool_calls" in turn:
        turn["tool_calls"] = [with_marked_name(call, f"call{i}_{n}") for n, call in enumerate(turn["tool_calls"])]
    return turn


def refuse_losses(turns: list[Message], tools: list[FunctionJson] | None, at: dict[str, int]) -> None:
    """Raise `BadInput` if a rendering, whose marks are `at`, lacks a turn's text, a call or a tool."""
    for i, turn in enumerate(turns):
        for mark in marks_of(turn, i):
            if mark not in at:
                part = "tool call" if mark.startswith("call") else "text"
                lost = f"the {part} of turn {i + 1} ({turn['role']})"
                raise BadInput(f"the chat template would silently drop {lost}; {REMEDY}")
    if any(f"tool{i}" not in at for i in range(len(tools or ()))):
        remedy = f"give the source `ignore: [tools]` to train without it, or {REMEDY}"
        raise BadInput(f"the chat template would silently drop the list of tools; {remedy}")
