"""In a message's text a mark stands for each image, until the chat template has run. Users see a tag in its place."""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

MARK = re.compile("\ufdd3([0-9a-f]{32})\ufdd4")
TAG = "<image>"
_TURN_MARK = re.compile("\ufdd0\\w+\ufdd1")

Messages = list[dict[str, Any]]
Prompt = TypeVar("Prompt", bound=str | Messages)


def mark_of(name: str) -> str:
    return f"\ufdd3{name}\ufdd4"


def names_in(prompt: str | Messages) -> list[str]:
    """List the names of a prompt's images, in order."""
    texts = [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]
    return [name for text in texts for name in MARK.findall(text)]


def with_tags(prompt: Prompt) -> Prompt:
    return _rewritten(prompt, lambda text: MARK.sub(TAG, text))


def with_marks(prompt: Prompt, names: Sequence[str]) -> Prompt:
    """Put the images' marks in the place of a prompt's first tags."""
    if not names:
        return prompt
    unplaced = map(mark_of, names)
    return _rewritten(prompt, lambda text: re.sub(TAG, lambda _: next(unplaced, TAG), text))


def count_tags(prompt: str | Messages) -> int:
    if isinstance(prompt, str):
        return prompt.count(TAG)
    return sum(message["content"].count(TAG) for message in prompt if message["role"] != "assistant")


def _rewritten(prompt: Prompt, rewrite: Callable[[str], str]) -> Prompt:
    """Rewrite the text of every turn that can have images. A tag in an answer is only text."""
    if isinstance(prompt, str):
        return cast(Prompt, rewrite(prompt))
    turns = [turn if turn["role"] == "assistant" else turn | {"content": rewrite(turn["content"])} for turn in prompt]
    return cast(Prompt, turns)


def as_parts(content: str) -> Messages:
    """Split a turn's text into the parts that a chat template takes.

    The renderer's mark after a last image joins the text before it, since some templates count the parts.
    """
    texts = MARK.split(content)[::2]
    written = [place for place, text in enumerate(texts[:-1]) if text.strip()]
    if written and (turn_mark := _TURN_MARK.fullmatch(texts[-1].strip())):
        core = texts[written[-1]].rstrip()
        texts[written[-1]] = texts[written[-1]].replace(core, core + turn_mark[0], 1)
        texts[-1] = texts[-1].replace(turn_mark[0], "")
    parts: Messages = []
    for place, text in enumerate(texts):
        if place:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return parts
