"""These records are the audit, as a manifest stores it and a result shows it. docs/data.md explains each figure."""

from typing import NotRequired

from typing_extensions import TypedDict  # Before Python 3.12, pydantic refuses the standard one.

SAMPLE_CHARS = 600


class Place(TypedDict):
    file: str
    line: int


class DroppedRow(Place):
    reason: str
    detail: str


class FileNote(TypedDict):
    file: str
    note: str


class UnreadFile(TypedDict):
    file: str
    reason: str


class LengthBin(TypedDict):
    up_to: int
    rows: int


class Lengths(TypedDict):
    min: int
    median: int
    p95: int
    p99: int
    max: int
    histogram: list[LengthBin]


class SamplePart(TypedDict):
    text: str
    supervised: bool
    branch: int


class DecodedSample(Place):
    parts: list[SamplePart]
    desirable: NotRequired[bool]  # Only examples with a label have this.


class Yield(TypedDict):
    """These figures say what a source's `generate` made of its rows."""

    file: str  # This file has the rows to train on.
    rows_read: int
    rows_dropped: dict[str, int]
    dropped_rows: list[DroppedRow]
    held_out: int
    prompts: int  # So many were answered for training.
    answers: int
    kept: int
    dropped: dict[str, int]  # These count the answers that were not kept.
    rows: int  # A pair is one row of two answers.


class SourceAudit(TypedDict):
    source: str
    layouts: dict[str, int]
    unused_columns: list[str]
    examples: int
    notes: list[FileNote]
    unread_files: NotRequired[list[UnreadFile]]  # It is not stored, since such files do not change the rows.
    generated: NotRequired[Yield]


class RowFigures(TypedDict):
    """These figures say what became of the rows that were read."""

    rows_read: int
    rows_used: int
    dropped: dict[str, int]
    dropped_rows: list[DroppedRow]
    truncated: int
    truncated_rows: list[Place]
    tokens_cut: NotRequired[int]  # The results of release 0.1 lack it.
    turn_examples: NotRequired[int]  # Earlier turns need so many examples of their own, with `turn_tokens` tokens.
    turn_tokens: NotRequired[int]
    unreferenced: NotRequired[int]  # Only data of prompts has this.
    unreferenced_rows: NotRequired[list[Place]]
    lengths: Lengths
    samples: list[DecodedSample]


class Thumbnail(TypedDict):
    """A thumbnail is a small copy of an image as the model sees it, with the size that it has there."""

    url: str
    width: int
    height: int
    tokens: int


class ImageFigures(TypedDict):
    count: int  # An image that several rows have is counted, and stored, once.
    tokens: int  # So many of an epoch's tokens stand for images.
    largest: int  # No image has more tokens.
    bytes: int
    thumbnails: list[Thumbnail]


class PackedFigures(TypedDict):
    """These figures say what was stored, for one epoch."""

    tokens: int
    supervised_tokens: int
    examples: int
    packed_rows: int
    fill: float
    narrowed_to: NotRequired[int]  # This is the room in a packed row, where that is less than a full row's.
    desirable: NotRequired[int]  # Only examples with a label have this.
    sets: NotRequired[dict[str, int]]  # This counts the examples of each named set.
    images: NotRequired[ImageFigures]


class CopyFigures(TypedDict):
    """These figures count the rows that are there more than once."""

    duplicates: int
    duplicates_rows: list[Place]
    overlap: NotRequired[int]  # Only `train` has this.
    overlap_rows: NotRequired[list[Place]]
    held_out: NotRequired[bool]  # `eval` says here whether it is a slice of the training sources.
    is_training_data: NotRequired[bool]  # `eval` says here whether the model trains, or has trained, on every row.


class SideAudit(RowFigures, PackedFigures, CopyFigures):
    sources: list[SourceAudit]
    steps_per_epoch: NotRequired[int]  # Only `train` has this. It depends on the batch size, so it is not stored.
    examples_per_step: NotRequired[float]


class Audit(TypedDict):
    train: SideAudit | None
    eval: SideAudit | None
    max_length: int
    suggested_max_length: int
    thinking_switch: NotRequired[str]  # Every conversation needed this template option, since all have reasoning.
    notes: list[str]


def shortened(text: str) -> str:
    """Leave out the middle of a text that is too long to show."""
    if len(text) <= SAMPLE_CHARS:
        return text
    return f"{text[: SAMPLE_CHARS // 2]} […] {text[-SAMPLE_CHARS // 2 :]}"


def answer_label(sample: DecodedSample, branch: int) -> str | None:
    """Say which answer a branch of a sample holds. Return None for a shared prompt, or an only answer without label."""
    if "desirable" in sample:
        return "desirable" if sample["desirable"] else "undesirable"
    if not branch:
        return None
    is_pair = max(part["branch"] for part in sample["parts"]) <= 2
    return ("chosen", "rejected")[branch - 1] if is_pair else f"answer {branch}"


def audit_sides(audit: Audit) -> dict[str, SideAudit]:
    """Return the audits of those of `train` and `eval` that have rows."""
    both = {"train": audit["train"], "eval": audit["eval"]}
    return {name: side for name, side in both.items() if side}


def scores_training_data(audit: Audit) -> bool:
    """Return whether the rows that are scored were trained on, because no other was there."""
    return bool(audit["eval"] and audit["eval"].get("is_training_data"))


def scored_rows_label(audit: Audit) -> str:
    """Return what to call the rows that are scored, wherever a user reads their scores."""
    return "training data" if scores_training_data(audit) else "held out"
