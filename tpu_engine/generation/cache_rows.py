"""Sequences move into the rows of a cache here, and from one cache to another.

A replica is a place along `dp`, with a whole model and an equal run of the rows. A sequence never leaves its replica.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from itertools import chain, groupby, zip_longest
from typing import NamedTuple

import numpy as np

from tpu_engine.data.images.patches import ImagePatches
from tpu_engine.generation.image_encoder import ImageEncoder
from tpu_engine.generation.prefill import chunks_for, prefill
from tpu_engine.generation.sequences import TokenSequence
from tpu_engine.generation.weights import DecodingModel
from tpu_engine.models.cache import NO_ROW, empty_cache, put_rows, row_of_each_replica, take_rows
from tpu_engine.models.inputs import Cache
from tpu_engine.models.spec.shapes import CacheSize


class _Prefilled(NamedTuple):
    """This is a prompt for each replica, with the cache that holds it, and its sequence as it was then."""

    prompts: list[tuple[list[int], list[str]] | None]
    sequences: list[TokenSequence | None]
    cache: Cache


def prefills_in_place(model: DecodingModel) -> bool:
    """Tell whether all rows are prefilled together, because each pass over the weights fetches them from the hosts."""
    return model.draft is not None and model.setup.arch.encoder is None


class CacheRows:
    """This is a cache with the sequence in each of its rows."""

    def __init__(self, model: DecodingModel, size: CacheSize) -> None:
        self.model = model
        self.size = size
        self.cache = empty_cache(model.setup, size)
        self.sequences: list[TokenSequence | None] = [None] * size.rows
        self.staging = row_of_each_replica(model.setup, size)
        self.per_replica = size.rows // self.staging.rows
        self.last_prefilled: _Prefilled | None = None  # The rest of a group may get rows only later.
        self.encoder = ImageEncoder(model)

    def free(self, sequence: TokenSequence) -> None:
        if sequence in self.sequences:
            self.sequences[self.sequences.index(sequence)] = None
            sequence.cached = 0

    def fill(self, waiting: deque[TokenSequence]) -> int:
        """Give free rows to waiting sequences, and prefill those and the resumed ones. Count the tokens computed."""
        resumed = [row for row, each in enumerate(self.sequences) if each and self._needs_prefill(each)]
        new = [row for row, each in enumerate(self.sequences) if each is None][: len(waiting)]
        for row in new:
            self.sequences[row] = waiting.popleft()
        if prefills_in_place(self.model):
            return self._prefill_in_place(new, resumed, waiting)
        computed = 0
        for rows in zip_longest(*self._by_replica(resumed)):
            staged = take_rows(self.model.setup, self.size, self.cache, self._within_replicas(rows))
            staged, width = self._prefill(self.staging, staged, [self._sequence(row) for row in rows], waiting)
            self._put(rows, staged)
            computed += width * len(rows)
        for groups in zip_longest(*map(self._by_prompt, self._by_replica(new)), fillvalue=[]):
            computed += self._prefill_groups(groups, waiting)
        return computed

    def would_fit(self, rows: int) -> bool:
        """Tell whether the sequences would fit a cache of this many rows."""
        return max(map(len, self._by_replica(self._taken()))) <= rows // self.staging.rows

    def resized(self, size: CacheSize) -> "CacheRows":
        """Move the sequences to a cache of another size, which has at least as many slots."""
        moved = CacheRows(self.model, size)
        moved.encoder = self.encoder
        for index, rows in enumerate(zip_longest(*self._by_replica(self._taken()))):
            targets = [replica * moved.per_replica + index for replica in range(len(rows))]
            moved._put(targets, take_rows(self.model.setup, self.size, self.cache, self._within_replicas(rows)))
            for target, row in zip(targets, rows, strict=True):
                moved.sequences[target] = self._sequence(row)
        return moved

    def _needs_prefill(self, sequence: TokenSequence) -> bool:
        return sequence.finish_reason is None and bool(chunks_for(self.model.setup, self.size, sequence))

    def _prefill(
        self, size: CacheSize, cache: Cache, sequences: list[TokenSequence | None], waiting: deque[TokenSequence]
    ) -> tuple[Cache, int]:
        self.encoder.prepare(_unread_images(sequences), _unread_images(chain(self.sequences, waiting)))
        return prefill(self.model, size, cache, sequences, self.encoder)

    def _prefill_groups(self, groups: tuple[list[int], ...], waiting: deque[TokenSequence]) -> int:
        """Prefill one prompt on each replica, and copy it to all the rows of that replica's group."""
        firsts = [self.sequences[group[0]] if group else None for group in groups]
        prompts = [each.prompt_key if each else None for each in firsts]
        width = 0
        if self.last_prefilled is None or self.last_prefilled.prompts != prompts:
            self.last_prefilled = None
            staged, width = self._prefill(self.staging, empty_cache(self.model.setup, self.staging), firsts, waiting)
            self.last_prefilled = _Prefilled(prompts, list(map(copy, firsts)), staged)
        for rows in zip_longest(*groups):
            self._put(rows, self.last_prefilled.cache)
            for row, first in zip(rows, self.last_prefilled.sequences, strict=True):
                if first and (sequence := self._sequence(row)):
                    sequence.cached = first.cached
                    sequence.padding = first.padding
        return width * len(groups)

    def _prefill_in_place(self, new: list[int], resumed: list[int], waiting: deque[TokenSequence]) -> int:
        for rows in zip_longest(*self._by_replica(new)):
            self._put(rows, empty_cache(self.model.setup, self.staging))
        sequences = [each if row in new or row in resumed else None for row, each in enumerate(self.sequences)]
        if not any(sequences):
            return 0
        self.cache, width = self._prefill(self.size, self.cache, sequences, waiting)
        return width * self.size.rows

    def _put(self, rows: Sequence[int | None], staged: Cache) -> None:
        self.cache = put_rows(self.model.setup, self.size, self.cache, self._within_replicas(rows), staged)

    def _taken(self) -> list[int]:
        return [row for row, each in enumerate(self.sequences) if each]

    def _sequence(self, row: int | None) -> TokenSequence | None:
        return None if row is None else self.sequences[row]

    def _by_replica(self, rows: list[int]) -> list[list[int]]:
        return [[row for row in rows if row // self.per_replica == replica] for replica in range(self.staging.rows)]

    def _by_prompt(self, rows: list[int]) -> list[list[int]]:
        """Group the neighbours that have the same tokens and images."""
        keys = {row: each.prompt_key for row in rows if (each := self.sequences[row])}
        return [list(group) for _, group in groupby(rows, key=keys.get)]

    def _within_replicas(self, rows: Sequence[int | None]) -> np.ndarray:
        return np.array([NO_ROW if row is None else row % self.per_replica for row in rows], np.int32)


def _unread_images(sequences: Iterable[TokenSequence | None]) -> Iterator[ImagePatches]:
    return (placed.image for sequence in sequences if sequence for placed in sequence.unread_images)
