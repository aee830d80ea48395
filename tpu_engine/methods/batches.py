"""Which rows a step trains on, and how they reach the devices."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

import jax
import numpy as np

from tpu_engine.hardware.sharding import sharding, shards
from tpu_engine.models.attention_kernels import SPLASH_TILE
from tpu_engine.models.setup import Setup
from tpu_engine.recipe.schema import Train

T = TypeVar("T")
Batch = dict[str, jax.Array]
"""The columns of `Rows.take`, with any that a feed adds. An objective sees [rows, length]; a step has several."""


class Table(Protocol):
    def take(self, indices: np.ndarray, width: int) -> dict[str, np.ndarray]: ...


def total_steps(train: Train, rows: int) -> int:
    return train.steps or train.epochs * math.ceil(rows / train.batch_size)


def step_rows(step: int, rows: int, batch_size: int, seed: int | None) -> np.ndarray:
    """The rows of a step (from 1). This is the whole data position: a resume on any hosts needs only the step."""
    epoch, within = divmod(step - 1, math.ceil(rows / batch_size))
    return _epoch_order(rows, seed, epoch)[within * batch_size : (within + 1) * batch_size]


@functools.lru_cache(maxsize=1)
def _epoch_order(rows: int, seed: int | None, epoch: int) -> np.ndarray:
    if seed is None:
        return np.arange(rows)
    # NumPy promises that RandomState's streams never change, and does not promise that of Generator's.
    return np.random.RandomState([seed, epoch]).permutation(rows)


def pass_shape(rows: int, width: int, train: Train, setup: Setup) -> tuple[int, int]:
    """Rows and width of one pass. A small data set is not padded out to `batch_size` or `max_length`."""
    count = min(train.batch_size, rows)
    return _round_up(math.ceil(count / train.passes), shards(setup.mesh, "batch")), row_width(width, setup)


def row_width(tokens: int, setup: Setup) -> int:
    tile = SPLASH_TILE if setup.attention in ("splash", "cudnn") else 16
    return _round_up(tokens, math.lcm(tile, shards(setup.mesh, "length")))


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def load_batch(rows: Table, indices: np.ndarray, shape: tuple[int, int, int], setup: Setup) -> Batch:
    """Columns of [passes, rows, width], padded with empty rows. Each host reads the rows of its own devices."""
    grid = np.pad(indices, (0, shape[0] * shape[1] - len(indices)), constant_values=-1).reshape(shape[:2])
    placed = sharding(setup.mesh, shape, (None, "batch", "length"))
    mine = np.zeros(shape[1], bool)
    for index in placed.addressable_devices_indices_map(shape).values():
        mine[index[1] if index else slice(None)] = True
    columns = rows.take(np.where(mine, grid, -1).ravel(), shape[2])
    arrays = {name: x.reshape(*shape[:2], *x.shape[1:]) for name, x in columns.items()}
    return {
        name: jax.make_array_from_callback(
            x.shape, sharding(setup.mesh, x.shape, (None, "batch", "length")), x.__getitem__
        )
        for name, x in arrays.items()
    }


def prefetched(load: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
    """`map(load, items)`, with the next one loading while the caller works."""
    with ThreadPoolExecutor(1) as pool:
        ahead = None
        for item in items:
            ready, ahead = ahead, pool.submit(load, item)
            if ready:
                yield ready.result()
        if ahead:
            yield ahead.result()
