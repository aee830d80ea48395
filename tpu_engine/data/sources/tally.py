"""Count what became of one source's rows, and refuse a source that loses too many."""

import math
from array import array
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from tpu_engine.data.audit.records import DroppedRow, FileNote
from tpu_engine.data.record import LEFT_OUT_ON_REQUEST, BadRow
from tpu_engine.data.sources.locate import LocatedSource
from tpu_engine.errors import BadInput

PLACES_KEPT = 20  # So many dropped rows are named for each source and reason. All are counted.


@dataclass
class SourceTally:
    """A tally records what became of one source's rows."""

    source: LocatedSource
    examples: range = range(0)
    layouts: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    dropped_rows: list[DroppedRow] = field(default_factory=list)
    notes: list[FileNote] = field(default_factory=list)
    unused_columns: list[str] = field(default_factory=list)
    overlong: "array[int]" = field(default_factory=lambda: array("i"))
    """These are the lengths of the rows that were dropped as too long, which a suggested max_length must count."""

    @property
    def lost(self) -> int:
        """Return how many rows were dropped, other than on request."""
        return self.dropped.total() - sum(self.dropped[reason] for reason in LEFT_OUT_ON_REQUEST)

    def own(self, examples: np.ndarray) -> np.ndarray:
        """Return those of the sorted `examples` that come from this source."""
        first, end = examples.searchsorted([self.examples.start, self.examples.stop])
        return examples[first:end]

    def drop(self, file: str, line: int, error: BadRow) -> None:
        self.dropped[error.reason] += 1
        if self.dropped[error.reason] <= PLACES_KEPT:
            detail = error.detail[:600].encode(errors="replace").decode()
            self.dropped_rows.append({"file": file, "line": line, "reason": error.reason, "detail": detail})

    def failure(self, problem: str) -> BadInput:
        lines = [f"{self.source.key} ({self.source.settings.source}): {problem}"]
        for reason, count in self.dropped.most_common():
            first = next(row for row in self.dropped_rows if row["reason"] == reason)
            lines.append(f"  {reason} ({count}), first at {first['file']}, line {first['line']}: {first['detail']}")
        return BadInput("\n".join(lines))

    def check_losses(self, max_dropped: float | None) -> None:
        """Refuse a source that has lost too many of its rows."""
        if not self.examples:
            read = self.dropped.total()
            raise self.failure(f"none of its {read} rows can be used" if read else "it has no rows")
        dropped = self.lost
        read = dropped + len(self.examples)
        # In a small file, a handful of rows is more than a tenth.
        limit = max(read / 10, min(5, read / 2)) if max_dropped is None else max_dropped * read
        allowed = int(limit + 1e-9)
        if dropped > allowed:
            raise self.failure(
                f"{dropped} of its {read} rows cannot be used, and data.max_dropped allows {allowed}; "
                f"mend them, or set it to {math.ceil(100 * dropped / read) / 100}"
            )
