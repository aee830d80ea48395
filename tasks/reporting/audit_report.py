"""The audit is shown in a terminal, or as Markdown. Whatever came from the data stays plain text in both."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tasks.reporting.markdown import fenced, table, text
from tpu_engine.data.audit.records import (
    Audit,
    DecodedSample,
    Place,
    SamplePart,
    SideAudit,
    Yield,
    answer_label,
    audit_sides,
)
from tpu_engine.errors import printable
from tpu_engine.storage.disk import size_text

SHOWN = 5  # This many rows are named for each finding. The JSON has more.
FILES_SHOWN = 20
IMAGE_HEADER = ["for", "different images", "image tokens", "of the largest", "stored"]
_UNREAD = {
    "unknown_format": "its suffix is not one that is read",
    "other_split": "it is of another split",
    "not_data": "its name says that it holds no rows",
    "hidden": "it is hidden",
}


class _AuditTable(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def show(audit: Audit, console: Console) -> None:
    for title, header, rows in _tables(audit):
        shown = Table(*header, title=title, title_justify="left", title_style="bold", box=None, header_style="dim")
        for column in shown.columns:
            column.overflow = "fold"
        for row in rows:
            shown.add_row(*(Text(printable(cell)) for cell in row))
        console.print(shown, "")
    for sample in _samples(audit):
        console.print(Text(printable(f"Sample from {_place(sample)}; ⟦this⟧ is trained on"), style="bold"))
        parts = ((_marked(sample, part), "green" if part["supervised"] else "dim") for part in sample["parts"])
        console.print(Text.assemble(*parts), "", sep="\n")
    for note in _advice(audit):
        console.print(Text(printable(note), style="yellow"))


def markdown(audit: Audit) -> str:
    blocks = ["## Data audit", *(f"- {text(printable(note))}" for note in _advice(audit))]
    for title, header, rows in _tables(audit):
        blocks += [f"### {title}", table(header, ([printable(cell) for cell in row] for row in rows))]
    if shown := thumbnails(audit):
        blocks += ["### Images as the model sees them", " ".join(f"![{caption}]({url})" for caption, url in shown)]
    for sample in _samples(audit):
        blocks += [f"### Sample from {text(printable(_place(sample)))}", "⟦This⟧ is trained on."]
        blocks.append(fenced("".join(_marked(sample, part) for part in sample["parts"]), "text"))
    return "\n\n".join(blocks) + "\n"


def yield_in_words(figures: Yield) -> str:
    dropped = "".join(f", {count:,} dropped ({reason})" for reason, count in figures["dropped"].items())
    return (
        f"Of {figures['answers']:,} answers to {figures['prompts']:,} prompts, {figures['kept']:,} are kept{dropped}."
    )


def yield_rows(audit: Audit) -> list[list[str]]:
    """Tabulate what each generating source made."""
    rows = []
    for source in audit["train"]["sources"] if audit["train"] else []:
        if figures := source.get("generated"):
            counts = {"rows read": figures["rows_read"]}
            counts |= {f"rows dropped: {reason}": count for reason, count in figures["rows_dropped"].items()}
            counts |= {"prompts held out": figures["held_out"], "prompts answered": figures["prompts"]}
            counts |= {"answers": figures["answers"]}
            counts |= {f"answers dropped: {reason}": count for reason, count in figures["dropped"].items()}
            rows += [["source", source["source"]], *([label, f"{count:,}"] for label, count in counts.items())]
            rows.append(["answers kept", f"{figures['kept']:,} ({figures['kept'] / figures['answers']:.1%})"])
            rows += [[_place(row), f"dropped: {row['detail']}"] for row in figures["dropped_rows"][:SHOWN]]
            rows.append(["file", figures["file"]])
    return rows


def image_rows(audit: Audit) -> list[list[str]]:
    """Tabulate the images of each side that has some, under `IMAGE_HEADER`."""
    rows = []
    for name, side in audit_sides(audit).items():
        if images := side.get("images"):
            tokens = f"{images['tokens']:,} ({images['tokens'] / side['tokens']:.0%})"
            rows.append([name, f"{images['count']:,}", tokens, f"{images['largest']:,}", size_text(images["bytes"])])
    return rows


def thumbnails(audit: Audit) -> list[tuple[str, str]]:
    """Return the caption and the URL of a few images, as the model sees them."""
    images = next((side["images"] for side in audit_sides(audit).values() if "images" in side), None)
    shown = images["thumbnails"] if images else []
    return [(f"{each['width']} x {each['height']} pixels, {each['tokens']:,} tokens", each["url"]) for each in shown]


def _tables(audit: Audit) -> Iterator[_AuditTable]:
    sides = audit_sides(audit)
    yield _AuditTable("Sources", ["for", "source", "detected", "examples"], list(_sources(sides)))

    if rows := yield_rows(audit):
        yield _AuditTable("Generated data", ["", ""], rows)

    reasons = list(dict.fromkeys(reason for side in sides.values() for reason in side["dropped"]))
    columns = [_counts(side, reasons) for side in sides.values()]
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    yield _AuditTable("Rows", ["", *sides], rows)

    if rows := image_rows(audit):
        yield _AuditTable("Images", IMAGE_HEADER, rows)

    if sets := audit["eval"] and audit["eval"].get("sets"):
        yield _AuditTable("Named sets", ["name", "examples"], [[name, f"{count:,}"] for name, count in sets.items()])

    if findings := [row for side in sides.values() for row in _findings(side)]:
        yield _AuditTable("Rows to look at", ["where", "what"], findings)

    sources = [source for side in sides.values() for source in side["sources"]]
    unread = {entry["file"]: entry["reason"] for source in sources for entry in source.get("unread_files", [])}
    if unread:
        yield _AuditTable("Files that were not read", ["file", "why"], list(_unread_files(unread)))

    name, side = next(iter(sides.items()))
    yield _AuditTable(f"Lengths in {name}", ["tokens up to", "rows", ""], list(_histogram(side)))


def _sources(sides: dict[str, SideAudit]) -> Iterator[list[str]]:
    for name, side in sides.items():
        if side.get("held_out"):
            yield [name, "held out of train", "", f"{side['examples']:,}"]
        for source in side["sources"]:
            found = [", ".join(source["layouts"]), *dict.fromkeys(note["note"] for note in source["notes"])]
            if source["unused_columns"]:
                found.append(f"columns not used: {', '.join(source['unused_columns'])}")
            yield [name, source["source"], "; ".join(found), f"{source['examples']:,}"]


def _counts(side: SideAudit, reasons: list[str]) -> dict[str, str]:
    counts = {
        "rows read": side["rows_read"],
        "rows used": side["rows_used"],
        **{f"dropped: {reason}": side["dropped"].get(reason, 0) for reason in reasons},
        "truncated": side["truncated"],
        "tokens cut": side.get("tokens_cut", 0),
        "duplicates": side["duplicates"],
        "tokens": side["tokens"],
        "supervised tokens": side["supervised_tokens"],
        "packed rows": side["packed_rows"],
    }
    return {label: f"{count:,}" for label, count in counts.items()} | {"fill": f"{side['fill']:.1%}"}


def _findings(side: SideAudit) -> Iterator[list[str]]:
    for reason in side["dropped"]:
        for row in [row for row in side["dropped_rows"] if row["reason"] == reason][:SHOWN]:
            yield [_place(row), f"dropped: {row['detail']}"]
    kept = {"truncated": side["truncated_rows"]}
    if "duplicate" not in side["dropped"]:
        kept["the same as an earlier row"] = side["duplicates_rows"]
    if "in_eval" not in side["dropped"]:
        kept["also in the evaluation data"] = side.get("overlap_rows", [])
    if side.get("unreferenced", 0) < side["rows_used"]:
        kept["it has no reference answer"] = side.get("unreferenced_rows", [])
    for what, places in kept.items():
        yield from ([_place(place), what] for place in places[:SHOWN])


def _unread_files(reasons: dict[str, str]) -> Iterator[list[str]]:
    for reason, why in _UNREAD.items():
        files = [file for file in reasons if reasons[file] == reason]
        yield from ([file, why] for file in files[:FILES_SHOWN])
        if len(files) > FILES_SHOWN:
            yield [f"and {len(files) - FILES_SHOWN:,} more, which the JSON names", why]


def _histogram(side: SideAudit) -> Iterator[list[str]]:
    bins = side["lengths"]["histogram"]
    tallest = max(entry["rows"] for entry in bins)
    for entry in bins:
        yield [f"{entry['up_to']:,}", f"{entry['rows']:,}", "█" * math.ceil(30 * entry["rows"] / tallest)]


def _advice(audit: Audit) -> Iterator[str]:
    yield f"max_length is {audit['max_length']}; the rows' lengths suggest {audit['suggested_max_length']}."
    if train := audit["train"]:
        yield f"An epoch is {train['steps_per_epoch']:,} step(s) of about {train['examples_per_step']:g} examples."
        if "turn_examples" in train:
            yield (
                f"The chat template rewrites earlier turns, so {train['turn_examples']:,} are examples of their own, "
                f"with {train['turn_tokens']:,} tokens."
            )
        if train["duplicates"] and "duplicate" not in train["dropped"]:
            yield f"{train['duplicates']:,} training row(s) repeat another; data.remove_duplicates drops them."
        if train["overlap"] and "in_eval" not in train["dropped"]:
            yield f"{train['overlap']:,} training row(s) are in data.eval too; data.remove_overlap holds them out."
    yield from (f"{note[0].upper()}{note[1:]}." for note in audit["notes"])


def _samples(audit: Audit) -> list[DecodedSample]:
    return next(iter(audit_sides(audit).values()))["samples"]


def _place(row: Place) -> str:
    return f"{row['file']}, line {row['line']}"


def _marked(sample: DecodedSample, part: SamplePart) -> str:
    content = printable(part["text"])
    if not part["supervised"]:
        return content
    label = answer_label(sample, part["branch"])
    return f"⟦{label}: {content}⟧" if label else f"⟦{content}⟧"
