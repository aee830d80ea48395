"""Markdown in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence

_MARKUP = re.compile(r"[<>&*`\[\]|\\#!~$]|\b_|_\b|:(?=/)")


def text(value: object) -> str:
    """The value as one line without markup. Character references are inert in every dialect; backslashes are not."""
    line = " ".join(str(value).split())
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", line)


def fenced(content: str, language: str = "") -> str:
    """A code block whose fence is longer than any run of backticks in it."""
    longest_run = max(map(len, re.findall("`+", content)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}{language}\n{content.rstrip()}\n{fence}"


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(text, row))} |" for row in [header, ["---"] * len(header), *rows])
