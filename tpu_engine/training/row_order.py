"""A step's number and the seed decide which rows it trains on."""

import functools
import math

import numpy as np

from tpu_engine.recipe.defaults import steps_in
from tpu_engine.recipe.schema import Train


def total_steps(train: Train, rows: int) -> int:
    if train.steps:
        return train.steps
    assert train.epochs
    return steps_in(train.epochs, math.ceil(rows / train.rows))


def step_rows(step: int, rows: int, batch_size: int, seed: int | None) -> np.ndarray:
    """Return the rows of a step (from 1).

    This is the whole data position: a resume on any hosts needs only the step.
    """
    epoch, within = divmod(step - 1, math.ceil(rows / batch_size))
    return _epoch_order(rows, seed, epoch)[within * batch_size : (within + 1) * batch_size]


@functools.lru_cache(maxsize=1)
def _epoch_order(rows: int, seed: int | None, epoch: int) -> np.ndarray:
    if seed is None:
        return np.arange(rows)
    # NumPy promises that RandomState's streams never change, and does not promise that of Generator's.
    return np.random.RandomState([seed, epoch]).permutation(rows)
