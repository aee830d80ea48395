"""The one sampling engine: it gives each sequence a row of the cache, and refills the rows that end from a queue.

It decides from the tokens alone, which every host sees. So on many hosts, each runs an engine and all stay in step.
"""

from collections import deque
from dataclasses import dataclass

from tpu_engine.errors import BadInput
from tpu_engine.generation.cache_rows import CacheRows
from tpu_engine.generation.decoding import MOST_STEPS, Extras, Visit, decode
from tpu_engine.generation.sequences import Completion, Sampling, TokenSequence
from tpu_engine.generation.weights import DecodingModel
from tpu_engine.hardware.sharding import round_up
from tpu_engine.models.cache import row_multiple, row_of_each_replica
from tpu_engine.models.setup import Setup
from tpu_engine.models.spec.shapes import CacheSize

# Each size of the cache is another compiled program. So sizes are this factor apart, and the cache shrinks only in
# work that has lasted so many steps, for answers that may have so many tokens to go.
SIZE_FACTOR = 4
STEPS_BEFORE_SHRINKING = 256
ROOM_FOR_SHRINKING = 64
LEAST_SLOTS = 256  # A cache that grows begins with this many.
PATIENCE = 0.25  # While others wait, a visit ends once rows have idled for this share of one step of all of them.


@dataclass
class WorkDone:
    prefilled: int = 0  # The prefills computed this many tokens, with their padding.
    decoded: int = 0  # The visits computed this many tokens, with those of idle rows.
    useful: int = 0  # Of those, this many were a sequence's.
    visits: int = 0


def cache_limit(setup: Setup, rows: int, tokens: int, int8: bool = False) -> CacheSize:
    """Return the size of a cache for so many sequences of so many tokens, on the mesh for decoding."""
    tokens = min(tokens, setup.arch.position_limit or tokens)
    return CacheSize(round_up(rows, row_multiple(setup)), round_up(tokens, 64), setup.dtype, int8)


def spare_caches(setup: Setup, limit: CacheSize) -> list[CacheSize]:
    """List what may exist beside a cache of the full size: a prefilled prompt, and the one that it shrinks to."""
    smaller = [limit._replace(rows=count) for count in _row_counts(setup, limit)[-2:-1]]
    return [row_of_each_replica(setup, limit), *smaller]


def _row_counts(setup: Setup, limit: CacheSize) -> list[int]:
    """List the numbers of rows that the cache may have, from the least."""
    multiple = row_multiple(setup)
    counts = [limit.rows]
    while counts[0] > multiple:
        counts.insert(0, round_up(counts[0] // SIZE_FACTOR or 1, multiple))
    return counts


class Engine:
    """An engine runs as many sequences at once as `limit` has rows. Its cache grows to that size as they need it."""

    def __init__(self, model: DecodingModel, limit: CacheSize) -> None:
        self.model = model
        self.limit = limit
        # The last token is drawn, and never read. So it needs no slot and no position.
        self.most_tokens = min(limit.slots, model.setup.arch.position_limit or limit.slots) + 1
        self.row_counts = _row_counts(model.setup, limit)
        self.waiting: deque[TokenSequence] = deque()
        self.rows: CacheRows | None = None
        self.steps = 0
        self.may_shrink = True
        self.work = WorkDone()

    def allocate(self) -> None:
        """Make the whole cache now, for work that is known to need it."""
        self.rows = CacheRows(self.model, self.limit)

    def release(self) -> None:
        """Drop the cache, and every sequence."""
        self.rows = None
        self.steps = 0
        self.waiting.clear()

    def add(self, sequence: TokenSequence) -> None:
        """Queue a sequence. Neighbours in the queue that have the same prompt share its prefill."""
        self._check_length(len(sequence.tokens))
        self.waiting.append(sequence)

    def resume(self, sequence: TokenSequence, ids: list[int], sampling: Sampling | None = None) -> None:
        """Give a paused sequence more tokens, and have it answer again from its cache."""
        self._check_length(len(sequence.tokens) + len(ids))
        sequence.tokens += ids
        sequence.sampling = sampling or sequence.sampling
        sequence.answer = Completion([], [])
        sequence.finish_reason = None
        if sequence not in self._held():
            self.waiting.appendleft(sequence)

    def remove(self, sequence: TokenSequence) -> None:
        """Take a sequence out, whether it waits, runs or is paused."""
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        if self.rows:
            self.rows.free(sequence)

    @property
    def has_work(self) -> bool:
        """Tell whether a visit would decode anything. Paused sequences may hold every row."""
        held = self._held()
        can_start = bool(self.waiting) and len(held) < self.limit.rows
        return can_start or any(sequence.finish_reason is None for sequence in held)

    def visit(self, most_steps: int = MOST_STEPS) -> list[TokenSequence]:
        """Fill the free rows, decode for up to this many steps, and return the sequences whose answers have ended."""
        with self.model.setup.exact_products():
            return self._visit(most_steps)

    def _visit(self, most_steps: int) -> list[TokenSequence]:
        rows = self._sized_rows()
        self.work.prefilled += rows.fill(self.waiting)
        running = [each if each and each.finish_reason is None else None for each in rows.sequences]
        patience = PATIENCE if self.waiting else MOST_STEPS
        visit = Visit.of(running, self.most_tokens, most_steps, int(patience * len(running)))

        decoded, rows.cache = decode(self.model, rows.size, rows.cache, visit, Extras.of(running))

        self.steps += int(decoded.steps)
        self.work.visits += 1
        self.work.decoded += int(decoded.steps) * len(running)
        for row, sequence in enumerate(running):
            if sequence:
                self._advance(sequence, int(decoded.read[row]), decoded.new_tokens(row, sequence.pending))
        return [each for each in running if each and each.finish_reason]

    def _advance(self, sequence: TokenSequence, read: int, new: Completion) -> None:
        if new.ids:
            sequence.append(new, self.most_tokens)
        sequence.cached += read
        overrun = max(0, 1 - sequence.pending)  # The devices went on past a stop string, and cannot go back.
        self.work.useful += read - overrun
        if overrun or (sequence.finish_reason and not sequence.pauses):
            self.remove(sequence)

    def _held(self) -> list[TokenSequence]:
        return [each for each in self.rows.sequences if each] if self.rows else []

    def _check_length(self, tokens: int) -> None:
        limit = self.model.setup.arch.limit
        if 0 < limit.tokens < tokens:
            raise BadInput(f"a prompt has {tokens} tokens, and this model is {limit}")
        if tokens >= self.most_tokens:
            raise BadInput(f"a prompt has {tokens} tokens, and this model has {self.most_tokens - 1} positions")

    def _sized_rows(self) -> CacheRows:
        """Return the cache's rows, at the size that the next visit needs."""
        held = self._held()
        sequences = [*held, *self.waiting]
        count = next((count for count in self.row_counts if count >= len(sequences)), self.limit.rows)
        slots = self.rows.size.slots if self.rows else LEAST_SLOTS
        while slots < max(len(each.tokens) for each in sequences) + MOST_STEPS:
            slots *= SIZE_FACTOR
        size = self.limit._replace(rows=count, slots=min(slots, self.limit.slots))
        if self.rows is None:
            self.rows = CacheRows(self.model, size)
        if count < self.rows.size.rows and not self._should_shrink(self.rows, count):
            size = size._replace(rows=self.rows.size.rows)
        if size != self.rows.size:
            self.rows = self.rows.resized(size)
        return self.rows

    def _should_shrink(self, rows: CacheRows, count: int) -> bool:
        room = max((each.room(self.most_tokens) for each in self._held()), default=0)
        is_worth_it = self.steps >= STEPS_BEFORE_SHRINKING and room >= ROOM_FOR_SHRINKING
        return self.may_shrink and is_worth_it and rows.would_fit(count)
