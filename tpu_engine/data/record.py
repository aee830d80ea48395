"""What readers yield, how one bad row is told from a bad source, and the limits on both."""

from typing import Any, NamedTuple

MAX_ROW_CHARS = 2**24
MAX_NESTING = 64
# A compressed file may always expand to the first figure, and beyond it by the second times its own size.
FREE_EXPANSION, MAX_EXPANSION = 2**26, 200


class BadRow(Exception):
    """One row cannot be used. It is dropped and counted under `reason`; `BadInput` stops everything instead."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason, self.detail = reason, detail


class Record(NamedTuple):
    line: int
    """Where the row starts, from 1. In a format without lines, the row's number."""
    value: Any
    """The row, or the `BadRow` that says why it could not be read."""
