"""Rows reach the devices as batches, of a few shapes."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import numpy as np

from tpu_engine.hardware.sharding import round_up, sharding, shards
from tpu_engine.models.kernels.splash import SPLASH_TILE
from tpu_engine.models.setup import Setup, Weights
from tpu_engine.recipe.schema import Train

T = TypeVar("T")
Batch = dict[str, Any]
"""A batch has the columns of `Rows.take`, and any that a source adds. An objective sees one pass, [rows, length].

A source can also add a `BatchModel`, which every pass sees whole.
"""
AXES = (None, "batch", "length")
MOST_STEP_WIDTHS = 4
LEAST_STEP_WIDTH = 128


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BatchModel:
    """This is another model, which the loss runs."""

    setup: Setup = field(metadata={"static": True})
    weights: Weights
    # If its tokenizer has more tokens than the trained model's, this is the first id that it alone knows.
    own_ids_from: int | None = field(default=None, metadata={"static": True})


class RowTable(Protocol):
    def take(self, indices: np.ndarray, width: int) -> dict[str, np.ndarray]: ...


class PassShape(NamedTuple):
    rows: int
    width: int


def columns_and_models(batch: Batch) -> tuple[Batch, Batch]:
    models = {name: value for name, value in batch.items() if isinstance(value, BatchModel)}
    return {name: value for name, value in batch.items() if name not in models}, models


def pass_shape(rows: int, width: int, train: Train, setup: Setup) -> PassShape:
    """Return the shape of one pass. A small data set is not padded out to `batch_size` or `max_length`."""
    rows_a_pass = math.ceil(min(train.rows, rows) / train.passes)
    return PassShape(round_up(rows_a_pass, shards(setup.mesh, "batch")), row_width(width, setup))


def row_width(tokens: int, setup: Setup) -> int:
    """Return the padded width for rows of this many tokens."""
    tile = SPLASH_TILE if setup.attention in ("splash", "cudnn") else 16
    return round_up(tokens, math.lcm(tile, shards(setup.mesh, "length")))


def step_widths(lengths: np.ndarray, rows_a_step: int, setup: Setup) -> list[int]:
    """Return the few widths that steps over rows of these lengths choose from, narrowest first. Each compiles the step.

    A width is offered if it saves a fifth of the one above, and a quarter of all steps can be expected to fit in it.
    """
    widest = row_width(int(lengths.max()), setup)
    narrower: list[int] = []
    above = widest
    while True:
        shorter = lengths[lengths <= 0.8 * above]
        if (len(shorter) / len(lengths)) ** rows_a_step < 0.25:
            break
        width = row_width(max(int(shorter.max()), LEAST_STEP_WIDTH), setup)
        if width >= above:
            break
        narrower.insert(0, width)
        above = width
    return [*narrower[: MOST_STEP_WIDTHS - 1], widest]


def coarse_width(tokens: int, setup: Setup) -> int:
    """Pad rows whose length differs from call to call to a power of two, so that few programs are compiled."""
    return row_width(max(64, 1 << (tokens - 1).bit_length()), setup)


def in_parts(indices: np.ndarray, size: int) -> list[np.ndarray]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def load_batch(table: RowTable, indices: np.ndarray, shape: tuple[int, int, int], setup: Setup) -> Batch:
    """Load columns of [passes, rows, width], padded with empty rows. Each host reads the rows of its own devices."""
    passes, rows, width = shape
    grid = np.pad(indices, (0, passes * rows - len(indices)), constant_values=-1).reshape(passes, rows)
    is_mine = np.zeros(rows, bool)
    for index in sharding(setup.mesh, shape, AXES).addressable_devices_indices_map(shape).values():
        is_mine[index[1] if index else slice(None)] = True
    batch: Batch = {}
    for name, column in table.take(np.where(is_mine, grid, -1).ravel(), width).items():
        x = column.reshape(passes, rows, *column.shape[1:])
        batch[name] = jax.make_array_from_callback(x.shape, sharding(setup.mesh, x.shape, AXES), x.__getitem__)
    return batch


def as_column(values: jax.Array, batch: Batch) -> jax.Array:
    """Give a program's result the sharding of a batch's columns.

    JAX spells a result's sharding in its own way, for which the step would be compiled a second time.
    """
    return jax.device_put(values, batch["ids"].sharding)


def prefetched(load: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
    """Yield `map(load, items)`, and load the next item while the caller works."""
    with ThreadPoolExecutor(1) as pool:
        ahead = None
        for item in items:
            ready = ahead
            ahead = pool.submit(load, item)
            if ready:
                yield ready.result()
        if ahead:
            yield ahead.result()
