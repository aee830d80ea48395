"""Every usable row of every source as an example: its tokens in a scratch file, and a few numbers in memory."""

import json
import os
import struct
from array import array
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import IO, Any

import numpy as np
from numpy.lib.recfunctions import require_fields

from tpu_engine.data.chat import Passage
from tpu_engine.data.forms import Form
from tpu_engine.data.layouts import Layouts
from tpu_engine.data.record import BadRow
from tpu_engine.data.sources import Located
from tpu_engine.data.tokenizer import Encoder
from tpu_engine.errors import BadInput
from tpu_engine.recipe.data import Data

BATCH_ROWS, BATCH_CHARS = 512, 2**20
PLACES_KEPT = 20  # For each source and reason, how many dropped rows are named. All are counted.
# `needed` is the max_length that would have kept the example whole. In the scratch file its tokens begin at byte
# `start`, and `note` bytes of JSON follow them.
FIELDS = {
    "key": "Q",
    "start": "q",
    "length": "i",
    "note": "i",
    "supervised": "i",
    "needed": "i",
    "file": "i",
    "line": "I",
    "cut": "?",
}
ENTRY = struct.Struct("=" + "".join(FIELDS.values()))


@dataclass
class Reading:
    """What became of one source's rows."""

    located: Located
    examples: range = range(0)
    layouts: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    places: list[dict[str, Any]] = field(default_factory=list)
    notes: dict[str, list[str]] = field(default_factory=dict)
    unused_columns: list[str] = field(default_factory=list)
    overlong: "array[int]" = field(default_factory=lambda: array("i"))
    """The lengths of the rows that were dropped for their length, which a suggested max_length must count."""

    def drop(self, file: str, line: int, error: BadRow) -> None:
        self.dropped[error.reason] += 1
        if self.dropped[error.reason] <= PLACES_KEPT:
            detail = error.detail[:600].encode(errors="replace").decode()
            self.places.append({"file": file, "line": line, "reason": error.reason, "detail": detail})

    def failure(self, problem: str) -> BadInput:
        lines = [f"{self.located.key} ({self.located.source.source}): {problem}"]
        for reason, count in self.dropped.most_common():
            first = next(place for place in self.places if place["reason"] == reason)
            lines.append(f"  {reason} ({count}), first at {first['file']}, line {first['line']}: {first['detail']}")
        return BadInput("\n".join(lines))


@dataclass(slots=True)
class _Row:
    file: str
    line: int
    key: int
    passages: list[Passage]
    margin: float
    note: bytes


class Pool:
    def __init__(self, scratch: IO[bytes], encoder: Encoder, form: Form, data: Data, vocab_size: int) -> None:
        self.encoder, self.form, self.data, self.vocab_size = encoder, form, data, vocab_size
        self.readings: list[Reading] = []
        self._scratch, self._entries, self._stored = scratch, bytearray(), 0
        self._files: dict[str, int] = {}

    @property
    def index(self) -> np.ndarray:
        """A record of `FIELDS` for each example."""
        return np.frombuffer(self._entries, np.dtype(list(FIELDS.items())))

    def read(self, start: int, size: int) -> bytes:
        # Not a memory map, whose pages would count as this process's memory.
        return os.pread(self._scratch.fileno(), size, start)

    def place(self, example: int) -> dict[str, Any]:
        return {"file": list(self._files)[self.index["file"][example]], "line": int(self.index["line"][example])}

    def add(self, located: Located) -> None:
        reading, first = Reading(located), len(self.index)
        with ThreadPoolExecutor(1) as thread:
            waiting = []
            for batch in self._batches(reading):  # One batch is rendered while the one before is tokenised.
                waiting.append((batch, thread.submit(self.encoder.encode, [p for row in batch for p in row.passages])))
                if len(waiting) > 1:
                    self._keep(reading, *waiting.pop(0))
            self._keep(reading, *waiting.pop())
        self._scratch.flush()
        reading.examples = range(first, len(self.index))
        self.readings.append(reading)
        _check_losses(reading, self.data.max_dropped)

    def _batches(self, reading: Reading) -> Iterator[list[_Row]]:
        layouts = Layouts(reading.located.source, self.encoder.uses_chat, self.form.name)
        batch, size = [], 0
        for file, (line, value) in reading.located.records(reading.notes):
            try:
                if isinstance(value, BadRow):
                    raise value
                layout, sample = self.encoder.read(layouts, value, file)
                if len(sample.answers) < self.form.answers:
                    raise BadRow(
                        "not_a_pair", f"this method needs chosen and rejected answers, and the row is {layout}"
                    )
                sample = replace(sample, answers=sample.answers[: self.form.answers])
                note = json.dumps(sample.note, default=str).encode() if sample.note else b""
                batch.append(_Row(file, line, sample.key(), self.encoder.passages(sample), sample.margin, note))
            except BadRow as error:
                reading.drop(file, line, error)
                if not reading.layouts and reading.dropped.total() == 10_000 and self.data.max_dropped != 1:
                    raise reading.failure("none of its first 10,000 rows can be used") from None
                continue
            except RecursionError:  # JSON text inside a cell, which no reader has looked into.
                reading.drop(file, line, BadRow("too_deep", "it is nested too deeply"))
                continue
            except BadInput as error:
                raise BadInput(f"{file}, line {line}: {error}") from None
            reading.layouts[layout] += 1
            size += len(batch[-1].passages[0].text) + len(note)
            if len(batch) == BATCH_ROWS or size > BATCH_CHARS:
                yield batch
                batch, size = [], 0
        reading.unused_columns = sorted(layouts.unused)
        yield batch

    def _keep(self, reading: Reading, batch: list[_Row], pending: Any) -> None:
        encodings = iter(pending.result())
        for row in batch:
            sequences = [self.encoder.tokens(passage, next(encodings)) for passage in row.passages]
            needed = max(map(len, sequences)) + (0 if self.form.answers else self.data.completion_length)
            try:
                tokens, is_cut = self.form.example(sequences, self.data)
            except BadRow as error:
                reading.drop(row.file, row.line, error)
                if error.reason in ("no_labels", "too_long"):
                    reading.overlong.append(needed)
                continue
            if (largest := int(tokens["ids"].max())) >= self.vocab_size:
                raise BadInput(
                    f"{row.file}, line {row.line}: the token {self.encoder.tokenizer.decode([largest])!r} has id "
                    f"{largest}, and the model's vocab_size is {self.vocab_size}; the tokenizer does not fit the model"
                )
            if self.form.name == "scored":
                tokens = require_fields(tokens, self.form.token)
                tokens["margin"][0] = row.margin
            sizes = len(tokens), len(row.note), np.count_nonzero(tokens["supervised"]), needed
            file = self._files.setdefault(row.file, len(self._files))
            self._entries += ENTRY.pack(row.key, self._stored, *sizes, file, row.line, is_cut)
            self._stored += self._scratch.write(tokens.tobytes() + row.note)


def _check_losses(reading: Reading, max_dropped: float | None) -> None:
    dropped = reading.dropped.total()
    read = dropped + len(reading.examples)
    if not reading.examples:
        raise reading.failure(f"none of its {read} rows can be used" if read else "it has no rows")
    # In a small file, a handful of rows is more than a tenth.
    allowed = max(read / 10, min(5, read / 2)) if max_dropped is None else max_dropped * read
    if dropped > allowed + 1e-9:
        raise reading.failure(
            f"{dropped} of its {read} rows cannot be used, and data.max_dropped allows {int(allowed + 1e-9)}; "
            f"mend them, or set it to {-(-100 * dropped // read) / 100}"
        )
