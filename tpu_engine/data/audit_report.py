"""The audit for people: in a terminal, and as Markdown. Whatever came from the data stays plain text in both."""

import re
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tpu_engine import markdown as md

Audit = dict[str, Any]
_INVISIBLE = re.compile("[\0-\b\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_BRANCHES = {1: "chosen", 2: "rejected"}
SHOWN = 5  # Rows named for each finding. The JSON has more.


def show(audit: Audit, console: Console) -> None:
    for title, (header, *rows) in _tables(audit):
        table = Table(*header, title=title, title_justify="left", title_style="bold", box=None, header_style="dim")
        for column in table.columns:
            column.overflow = "fold"
        for row in rows:
            table.add_row(*(Text(_visible(cell)) for cell in row))
        console.print(table, "")
    for sample in _samples(audit):
        console.print(Text(_visible(f"Sample from {_place(sample)}; ⟦this⟧ is trained on"), style="bold"))
        parts = ((_marked(part), "green" if part["supervised"] else "dim") for part in sample["parts"])
        console.print(Text.assemble(*parts), "", sep="\n")
    for note in _advice(audit):
        console.print(Text(_visible(note), style="yellow"))


def markdown(audit: Audit) -> str:
    blocks = ["## Data audit", *(f"- {md.text(_visible(note))}" for note in _advice(audit))]
    for title, (header, *rows) in _tables(audit):
        blocks += [f"### {title}", md.table(header, ([_visible(cell) for cell in row] for row in rows))]
    for sample in _samples(audit):
        blocks += [f"### Sample from {md.text(_visible(_place(sample)))}", "⟦This⟧ is trained on."]
        blocks.append(md.fenced("".join(map(_marked, sample["parts"])), "text"))
    return "\n\n".join(blocks) + "\n"


def _tables(audit: Audit) -> Iterator[tuple[str, list[list[str]]]]:
    sides = {name: audit[name] for name in ("train", "eval") if audit[name]}
    yield "Sources", [["for", "source", "detected", "examples"], *_sources(sides)]

    counts = {key.replace("_", " "): key for key in ("rows_read", "rows_used", "truncated", "duplicates", "tokens")}
    counts |= {"supervised tokens": "supervised_tokens", "packed rows": "packed_rows"}
    rows = [[label, *(f"{side[key]:,}" for side in sides.values())] for label, key in counts.items()]
    reasons = dict.fromkeys(reason for side in sides.values() for reason in side["dropped"])
    rows[2:2] = [[f"dropped: {r}", *(f"{side['dropped'].get(r, 0):,}" for side in sides.values())] for r in reasons]
    yield "Rows", [["", *sides], *rows, ["fill", *(f"{side['fill']:.1%}" for side in sides.values())]]

    if findings := [row for side in sides.values() for row in _findings(side)]:
        yield "Rows to look at", [["where", "what"], *findings]

    name, side = next(iter(sides.items()))
    bins = side["lengths"]["histogram"]
    tallest = max(entry["rows"] for entry in bins)
    bars = [[f"{b['up_to']:,}", f"{b['rows']:,}", "█" * -(-30 * b["rows"] // tallest)] for b in bins]
    yield f"Lengths in {name}", [["tokens up to", "rows", ""], *bars]


def _sources(sides: Audit) -> Iterator[list[str]]:
    for name, side in sides.items():
        if side.get("held_out"):
            yield [name, "held out of train", "", f"{side['examples']:,}"]
        for source in side["sources"]:
            found = [", ".join(source["layouts"]), *dict.fromkeys(note["note"] for note in source["notes"])]
            found += [f"columns not used: {', '.join(source['unused_columns'])}"] * bool(source["unused_columns"])
            yield [name, source["source"], "; ".join(found), f"{source['examples']:,}"]


def _findings(side: Audit) -> Iterator[list[str]]:
    for reason in side["dropped"]:
        for row in [row for row in side["dropped_rows"] if row["reason"] == reason][:SHOWN]:
            yield [_place(row), f"dropped: {row['detail']}"]
    kept = {"truncated": "truncated"}
    kept |= {} if "duplicate" in side["dropped"] else {"duplicates": "the same as an earlier row"}
    kept |= {} if "in_eval" in side["dropped"] else {"overlap": "also in the evaluation data"}
    for key, what in kept.items():
        yield from ([_place(row), what] for row in side.get(f"{key}_rows", [])[:SHOWN])


def _advice(audit: Audit) -> Iterator[str]:
    yield f"max_length is {audit['max_length']}; the rows' lengths suggest {audit['suggested_max_length']}."
    if train := audit["train"]:
        yield f"An epoch is {train['steps_per_epoch']:,} step(s) of about {train['examples_per_step']:g} examples."
        if train["duplicates"] and "duplicate" not in train["dropped"]:
            yield f"{train['duplicates']:,} training row(s) repeat another; data.remove_duplicates drops them."
        if train["overlap"] and "in_eval" not in train["dropped"]:
            yield f"{train['overlap']:,} training row(s) are evaluated on too; data.remove_overlap drops them."
    yield from (f"{note[0].upper()}{note[1:]}." for note in audit["notes"])


def _samples(audit: Audit) -> list[Audit]:
    return (audit["train"] or audit["eval"])["samples"]


def _place(row: Audit) -> str:
    return f"{row['file']}, line {row['line']}"


def _marked(part: Audit) -> str:
    text = _visible(part["text"])
    label = f"{_BRANCHES[part['branch']]}: " if part["branch"] in _BRANCHES else ""
    return f"⟦{label}{text}⟧" if part["supervised"] else text


def _visible(text: str) -> str:
    return _INVISIBLE.sub(lambda match: ascii(match[0])[1:-1], text)
