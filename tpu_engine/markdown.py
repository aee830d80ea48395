"""Markdown in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence


def text(value: object) -> str:
    """One line. Character references are inert in every dialect, which backslashes are not."""
    return re.sub(
        r"[<>&*`\[\]|\\#!~$]|\b_|_\b|:(?=/)", lambda found: f"&#{ord(found[0])};", " ".join(str(value).split())
    )


def fenced(content: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", content))])
    return f"{fence}{language}\n{content.rstrip()}\n{fence}"


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(text, row))} |" for row in [header, ["---"] * len(header), *rows])
