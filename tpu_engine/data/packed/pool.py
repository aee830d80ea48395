"""The pool keeps every usable row as an example, with its tokens in a scratch file and a few numbers in memory."""

import json
import os
import struct
from array import array
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
from numpy.lib.recfunctions import require_fields

from tpu_engine.data.audit.records import Place
from tpu_engine.data.chat.renderer import Passage
from tpu_engine.data.columns import check_where
from tpu_engine.data.encoding.example_types import ExampleType, in_pieces, piece_lengths, reaches_last_answer
from tpu_engine.data.encoding.text import TextEncoder
from tpu_engine.data.layouts.detect import PAIR_HINT
from tpu_engine.data.layouts.to_sample import RowParser
from tpu_engine.data.record import BadRow, Record
from tpu_engine.data.sources.locate import LocatedSource, SourceReader
from tpu_engine.data.sources.made import with_own_reference
from tpu_engine.data.sources.tally import PLACES_KEPT, SourceTally
from tpu_engine.errors import BadInput
from tpu_engine.protocol.progress import Progress
from tpu_engine.recipe.data import Data

BATCH_ROWS = 512
BATCH_CHARS = 2**20
PROGRESS_STEPS = 1000
# `needed` is the max_length that would have kept the example whole, and `cut` the tokens that it lost. In the scratch
# file its tokens begin at byte `start`, after `cells` and then `note` bytes of JSON. `split` divides a row that
# `has_pieces`.
FIELDS = {
    "prompt_key": "Q",
    "answered_key": "Q",
    "key": "Q",
    "start": "q",
    "length": "i",
    "note": "i",
    "cells": "i",
    "supervised": "i",
    "needed": "i",
    "source": "H",
    "file": "i",
    "line": "I",
    "cut": "i",
    "turn_examples": "i",
    "turn_tokens": "i",
    "is_text": "?",
    "lacks_reference": "?",
    "has_pieces": "?",
    "is_desirable": "?",
}
ENTRY = struct.Struct("=" + "".join(FIELDS.values()))


@dataclass(slots=True)
class _RenderedRow:
    """This is a row as the text to tokenise, with all else that its example needs."""

    file: str
    line: int
    layout: str
    keys: tuple[int, int, int]
    passages: list[Passage]
    earlier: tuple[Passage, ...]  # Each of these earlier turns is an example of its own.
    margin: float
    is_desirable: bool
    note: bytes
    cells: bytes
    is_text: bool
    lacks_reference: bool


class ExamplePool:
    """A pool numbers the rows of all sources in the order in which they were read. The pieces of split rows follow."""

    def __init__(
        self,
        scratch: IO[bytes],
        encoder: TextEncoder,
        example_type: ExampleType,
        data: Data,
        vocab_size: int,
        keeps_columns: bool,
    ) -> None:
        """With `keeps_columns`, the note of an example with an answer has the row's other columns, for metrics."""
        self.keeps_columns = keeps_columns
        self.encoder = encoder
        self.example_type = example_type
        self.data = data
        self.vocab_size = vocab_size
        self.tallies: list[SourceTally] = []
        self._scratch = scratch
        self._scratch_size = 0
        self._entries = bytearray()
        self._file_numbers: dict[str, int] = {}
        self._piece_lengths: dict[int, array[int]] = {}  # Each row that `has_pieces` is a key.

    @property
    def index(self) -> np.ndarray:
        """Return a record of `FIELDS` for each example."""
        return np.frombuffer(self._entries, np.dtype(list(FIELDS.items())))

    @property
    def rows(self) -> np.ndarray:
        """Return the part of `index` that has a record for each row, without the pieces."""
        return self.index[: self.tallies[-1].examples.stop]

    def keys(self, rows: np.ndarray) -> np.ndarray:
        """Return the three hashes of each of these rows, as `row_keys` describes them."""
        return np.stack([self.index[name][rows] for name in ("prompt_key", "answered_key", "key")], axis=1)

    def split(self, rows: np.ndarray) -> np.ndarray:
        """Return the examples of these rows. A row that makes several is replaced by its pieces.

        That is a text kept past `max_length`, a judged pair, or a conversation whose earlier turns need their own. This
        comes after rows are chosen, so that a row is held out, or found to be a copy, as a whole.
        """
        parts = []
        done = 0
        for place in np.flatnonzero(self.index["has_pieces"][rows]).tolist():
            parts += [rows[done:place], self._add_pieces(int(rows[place]))]
            done = place + 1
        return np.concatenate([*parts, rows[done:]])

    def first_piece(self, row: int) -> np.ndarray:
        """Return the tokens of the first example that a row makes."""
        tokens = self.tokens(row)
        return tokens[: self._piece_lengths[row][0]] if self.index["has_pieces"][row] else tokens

    def _add_pieces(self, row: int) -> np.ndarray:
        tokens = self.tokens(row)
        lengths = np.array(self._piece_lengths[row])
        starts = lengths.cumsum() - lengths
        pieces = np.repeat(self.index[row], len(lengths))
        pieces["start"] += starts * self.example_type.token.itemsize
        pieces["length"] = lengths
        pieces["note"][1:] = 0
        pieces["supervised"] = np.add.reduceat(tokens["supervised"], starts, dtype=np.int32)
        pieces["is_desirable"][1:] = not self.example_type.is_judged
        first = len(self.index)
        self._entries += pieces.tobytes()
        return np.arange(first, first + len(pieces))

    def tokens(self, example: int) -> np.ndarray:
        return np.frombuffer(self.token_bytes(np.array([example])), self.example_type.token)

    def token_bytes(self, examples: np.ndarray) -> bytes:
        entries = self.index[examples][["start", "length"]].tolist()
        size = self.example_type.token.itemsize
        return b"".join(self._read(start, length * size) for start, length in entries)

    def cell_bytes(self, examples: np.ndarray) -> bytes:
        entries = self.index[examples][["start", "note", "cells"]].tolist()
        return b"".join(self._read(start - note - cells, cells) for start, note, cells in entries)

    def note_bytes(self, examples: np.ndarray) -> bytes:
        entries = self.index[examples][["start", "note"]].tolist()
        return b"".join(self._read(start - note, note) for start, note in entries)

    def place(self, example: int) -> Place:
        entry = self.index[example]
        return {"file": list(self._file_numbers)[entry["file"]], "line": int(entry["line"])}

    def is_from(self, file: str) -> np.ndarray:
        """Return a mask of the examples that were read from this file."""
        return self.index["file"] == self._file_numbers.get(file, -1)

    def first_places(self, examples: np.ndarray) -> list[Place]:
        return [self.place(example) for example in examples[:PLACES_KEPT]]

    def count_as_dropped(self, examples: np.ndarray, why: BadRow) -> None:
        """Enter the sorted `examples` in their sources' tallies. They stay in the index."""
        for tally in self.tallies:
            own = tally.own(examples)
            tally.dropped[why.reason] += len(own)
            for place in self.first_places(own):
                tally.dropped_rows.append({**place, "reason": why.reason, "detail": why.detail})

    def add(self, source: LocatedSource, for_metrics: bool = False) -> None:
        """Read and tokenise a source. One batch is rendered while the one before it is tokenised.

        With `for_metrics`, each example that holds its row's last answer gets a note.
        """
        first = len(self.index)
        tally = SourceTally(source)
        self.tallies.append(tally)
        with ThreadPoolExecutor(1) as thread:
            waiting = []
            for batch in self._rendered_batches(for_metrics):
                passages = [passage for row in batch for passage in (*row.passages, *row.earlier)]
                waiting.append((batch, thread.submit(self.encoder.encode, passages)))
                if len(waiting) > 1:
                    self._keep(*waiting.pop(0))
            self._keep(*waiting.pop())
        self._scratch.flush()
        tally.examples = range(first, len(self.index))
        tally.check_losses(self.data.max_dropped)

    def _read(self, start: int, size: int) -> bytes:
        # The pages of a memory map would count as this process's memory.
        return os.pread(self._scratch.fileno(), size, start)

    def _rendered_batches(self, for_metrics: bool) -> Iterator[list[_RenderedRow]]:
        """Yield the usable rows of the newest source in batches. The last batch may be empty."""
        tally = self.tallies[-1]
        reader = SourceReader(tally.source)
        parser = RowParser(tally.source.settings, self.encoder.uses_chat, self.example_type, for_metrics)
        progress = Progress(f"Reading {tally.source.key}", PROGRESS_STEPS)
        batch = []
        size = 0
        for file, record in reader.records():
            if (steps := int(reader.share_read * PROGRESS_STEPS) - progress.done) > 0:
                progress.advance(steps)
            try:
                row = self._render(parser, file, record)
            except BadRow as error:
                tally.drop(file, record.line, error)
                if not tally.layouts and tally.lost == 10_000 and self.data.max_dropped != 1:
                    raise tally.failure("none of its first 10,000 rows can be used") from None
                continue
            except RecursionError:  # A cell may hold JSON text, which no reader has looked into.
                tally.drop(file, record.line, BadRow("too_deep", "it is nested too deeply"))
                continue
            except BadInput as error:
                raise BadInput(f"{file}, line {record.line}: {error}") from None
            tally.layouts[row.layout] += 1
            batch.append(row)
            size += sum(len(passage.text) for passage in (row.passages[0], *row.earlier)) + len(row.note)
            if len(batch) == BATCH_ROWS or size > BATCH_CHARS:
                yield batch
                batch = []
                size = 0
        if progress.done < PROGRESS_STEPS:
            progress.advance(PROGRESS_STEPS)
        try:
            parser.guard.finish()
        except BadInput as error:
            raise BadInput(f"{tally.source.key} ({tally.source.settings.source}): {error}") from None
        tally.notes = reader.notes
        tally.unused_columns = sorted(parser.log.unused)
        yield batch

    def _render(self, parser: RowParser, file: str, record: Record) -> _RenderedRow:
        if isinstance(record.value, BadRow):
            raise record.value
        if isinstance(record.value, dict):
            check_where(record.value, parser.source.where)
        layout, sample = self.encoder.read(parser, record.value, file)
        if self.tallies[-1].source.is_made:
            sample = with_own_reference(sample, record.value)
        if sample.note and not (self.keeps_columns or self.example_type.prompts_only):
            sample.note["columns"] = {}
        if len(sample.answers) < self.example_type.answers:
            problem = f"this method needs chosen and rejected answers, and the row is {layout}"
            raise BadRow("not_a_pair", f"{problem}; give the source {PAIR_HINT}, or use `method: sft`")
        if len(sample.answers) > self.example_type.answers and not self.example_type.is_judged:
            sample = replace(sample, answers=sample.answers[: self.example_type.answers])
        note = json.dumps(sample.note, default=str).encode() if sample.note else b""
        passages = self.encoder.passages(sample, prompted=not self.example_type.is_only_read)
        if not self.example_type.takes_text and any(passage.earlier for passage in passages):
            self.encoder.chat.notes["answers have earlier turns that the chat template rewrites, left untrained"] += 1
        return _RenderedRow(
            file=file,
            line=record.line,
            layout=layout,
            keys=sample.keys(),
            passages=passages,
            earlier=passages[0].earlier if self.example_type.takes_text else (),
            margin=sample.margin,
            is_desirable=sample.is_desirable,
            note=note,
            cells=json.dumps(sample.cells, default=str).encode() if sample.cells else b"",
            is_text=sample.is_text,
            lacks_reference=sample.note is not None and not (sample.note["answer"] or "").strip(),
        )

    def _keep(self, batch: list[_RenderedRow], pending: Future[list[Any]]) -> None:
        """Make an example of each row of the newest source's batch, once it is tokenised."""
        tally = self.tallies[-1]
        encodings = iter(pending.result())
        room_to_answer = 0 if self.example_type.answers else self.data.completion_length
        for row in batch:
            encoded = [(passage, next(encodings)) for passage in (*row.passages, *row.earlier)]
            try:
                tokens = [self.encoder.tokens(*each) for each in encoded]
                sequences = tokens[: len(row.passages)]
                earlier = tokens[len(row.passages) :]
                needed = max(map(len, sequences)) + room_to_answer
                pieces, cut = self._examples(row, sequences, earlier)
            except BadRow as error:
                tally.drop(row.file, row.line, error)
                if error.reason in ("no_labels", "too_long"):
                    tally.overlong.append(needed)
                continue
            if cut and row.note and self.example_type.answers and not reaches_last_answer(pieces[0], sequences[0]):
                row.note = b""
            self._store(row, pieces, needed, cut)

    def _examples(
        self, row: _RenderedRow, sequences: list[np.ndarray], earlier: list[np.ndarray]
    ) -> tuple[list[np.ndarray], int]:
        """Return the tokens of each example that a row makes, and how many tokens were cut."""
        max_length = self.data.max_length
        if self.tallies[-1].source.is_made and (longest := max(map(len, sequences))) > max_length:
            raise BadRow("too_long", f"with its answer it has {longest} tokens, and data.max_length is {max_length}")
        if row.is_text and self.data.splits_text and len(sequences[0]) > max_length:
            ends = np.cumsum(piece_lengths(len(sequences[0]), max_length))
            return np.split(in_pieces(sequences[0], max_length), ends[:-1]), 0
        if earlier:
            return self._turn_examples([*sequences, *earlier])
        tokens, cut = self.example_type.example(sequences, self.data)
        if self.example_type.is_judged and len(sequences) > 1:
            return np.split(tokens, [np.count_nonzero(tokens["desirable"])]), cut
        return [tokens], cut

    def _turn_examples(self, sequences: list[np.ndarray]) -> tuple[list[np.ndarray], int]:
        """Make an example of each sequence that `max_length` leaves something of. Raise `BadRow` if there is none."""
        examples = []
        lost = 0
        for number, sequence in enumerate(sequences, 1):
            try:
                tokens, cut = self.example_type.example([sequence], self.data)
                examples.append(tokens)
            except BadRow:
                if number == len(sequences) and not examples:
                    raise
                cut = len(sequence)
            lost += cut
        return examples, lost

    def _store(self, row: _RenderedRow, pieces: list[np.ndarray], needed: int, cut: int) -> None:
        start = self._scratch_size + len(row.cells) + len(row.note)
        before = 0
        for piece in pieces:
            self.encoder.finish(piece, start + before * self.example_type.token.itemsize)
            before += len(piece)
        tokens = pieces[0]
        has_pieces = len(pieces) > 1
        if has_pieces:
            tokens = np.concatenate(pieces)
            self._piece_lengths[len(self.index)] = array("i", map(len, pieces))
        largest = int(tokens["ids"].max())
        if largest >= self.vocab_size:
            raise BadInput(
                f"{row.file}, line {row.line}: the token {self.encoder.tokenizer.decode([largest])!r} has id "
                f"{largest}, and the model's vocab_size is {self.vocab_size}; the tokenizer does not fit the model"
            )
        if self.example_type.is_judged:
            tokens["desirable"] &= row.is_desirable
        if self.example_type.has_margin:
            tokens = require_fields(tokens, self.example_type.token)
            tokens["margin"][0] = row.margin
        prompt_key, answered_key, key = row.keys
        entry = {
            "prompt_key": prompt_key,
            "answered_key": answered_key,
            "key": key,
            "start": start,
            "length": len(tokens),
            "note": len(row.note),
            "cells": len(row.cells),
            "supervised": np.count_nonzero(tokens["supervised"]),
            "needed": needed,
            "source": len(self.tallies) - 1,
            "file": self._file_numbers.setdefault(row.file, len(self._file_numbers)),
            "line": row.line,
            "cut": cut,
            "turn_examples": len(pieces) - 1 if row.earlier else 0,
            "turn_tokens": len(tokens) - len(pieces[0]) if row.earlier else 0,
            "is_text": row.is_text,
            "lacks_reference": row.lacks_reference,
            "has_pieces": has_pieces,
            "is_desirable": row.is_desirable,
        }
        self._entries += ENTRY.pack(*[entry[name] for name in FIELDS])
        self._scratch_size += self._scratch.write(row.cells + row.note + tokens.tobytes())
