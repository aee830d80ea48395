"""Readers yield these records, raise these errors for a bad row or a bad file, and keep to these limits."""

from typing import Any, NamedTuple

from tpu_engine.errors import BadInput

MAX_ROW_CHARS = 2**24
MAX_NESTING = 64
# A compressed file may always expand to the first figure, and beyond it by the second times its own size.
FREE_EXPANSION = 2**26
MAX_EXPANSION = 200

# A row that is dropped for one of these reasons was meant to be, and does not count as a loss.
LEFT_OUT_ON_REQUEST = ("filtered", "switched_off", "tie", "cut_off")

Row = dict[str, Any]
"""A row of the user's data maps each column's name to its cell."""


class BadRow(Exception):
    """One row cannot be used. It is dropped and counted under `reason`; `BadInput` stops everything instead."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason
        self.detail = detail


class BadLine(BadInput):
    """A file cannot be read past a certain line."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


class Record(NamedTuple):
    line: int
    """The row starts on this line, counted from 1. In a format without lines, it is the row's number."""
    value: Any
    """This is the row, or the `BadRow` that says why it could not be read."""


class Remark(NamedTuple):
    """A remark is something that a reader had to guess about its file, and that the audit reports."""

    text: str


class ShareRead(NamedTuple):
    """This says how far a reader has come in its file, from 0 to 1."""

    share: float


def too_large(line: int) -> BadLine:
    return BadLine(line, f"the row is larger than the limit of {MAX_ROW_CHARS:,} characters")


def check_expansion(expanded: int, compressed: int) -> None:
    if expanded > max(FREE_EXPANSION, MAX_EXPANSION * compressed):
        raise BadInput(
            f"it expands past the limit of {MAX_EXPANSION} times its size; "
            "if that is right, unpack it first or save it as JSON Lines"
        )
