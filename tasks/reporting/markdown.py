"""These functions write Markdown in which users' text stays text."""

import re
from collections.abc import Callable, Iterable, Sequence

# These are inline marks, the signs by which an address becomes a link, and what would begin a list.
_MARKUP = re.compile(r"[<>&*`\[\]|\\#!~$@]|\b_|_\b|:(?=/)|(?<=www)\.|^[-+](?=[-\s]|$)|(?<=\d)[.)](?=\s)", re.IGNORECASE)


def text(value: object) -> str:
    """Write a value as one line without markup, for Prefect. Its first UI would show character references raw."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(str(value).split()))


def card_text(value: object) -> str:
    """Write a value as one line without markup, for the Hub. There, two backslashes may begin a formula."""
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", " ".join(str(value).split()))


def fenced(content: str, language: str = "") -> str:
    """Write a code block whose fence is longer than any run of backticks in it."""
    longest_run = max(map(len, re.findall("`+", content)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}{language}\n{content.rstrip()}\n{fence}"


def table(header: Sequence[object], rows: Iterable[Sequence[object]], escape: Callable[[object], str] = text) -> str:
    cells = [list(map(escape, row)) for row in [header, *rows]]
    cells.insert(1, ["---"] * len(header))
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)
