"""Choose which examples are held out, and how often the others are trained on. Examples are numbers in the pool."""

from typing import TypeVar

import numpy as np

from tpu_engine.errors import BadInput
from tpu_engine.recipe.data import Holdout

MAX_REPEATS = 1000
Item = TypeVar("Item")


def hold_out(keys: np.ndarray, holdout: Holdout, seed: int) -> np.ndarray:
    """Return a mask of the held-out rows: those whose content draws a low number, so copies of a row stay together.

    More data can only lower the threshold, so a row that was trained on is not evaluated on later. The exception is the
    one row that is kept back for training when every row would be held out.
    """
    draws = keys ^ np.uint64(seed * 0x9E3779B97F4A7C15 % 2**64)
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        draws ^= draws >> np.uint64(31)
        draws *= np.uint64(multiplier)
    low = np.sort(draws[draws < np.uint64(holdout.share * 2**64)])[: holdout.max_rows]
    threshold = low[-1] if len(low) else draws.min()
    return (draws <= threshold) & (draws < draws.max())


def spread_evenly(items: list[Item], most: int | None) -> list[Item]:
    """Pick at most `most` evenly spaced items.

    Stored examples lie by length or by source, so the first are no fair sample.
    """
    if most is None or len(items) <= most:
        return items
    return [items[(2 * number + 1) * len(items) // (2 * most)] for number in range(most)]


def repeats(keys: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that equal an earlier row."""
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    mask = np.zeros(len(keys), bool)
    mask[order[1:][ordered[1:] == ordered[:-1]]] = True
    return mask


def mix(sources: list[np.ndarray], weights: list[float | None], seed: int) -> list[np.ndarray]:
    """Return each source's examples in one epoch. Weights are met by repeating rows, never by leaving any out."""
    if not any(weights):
        return sources
    scale = max(len(examples) / (weight or 1) for examples, weight in zip(sources, weights, strict=True))
    random = np.random.RandomState(seed)
    mixed = []
    for i, (examples, weight) in enumerate(zip(sources, weights, strict=True)):
        times, extra = divmod(round(scale * (weight or 1)), len(examples)) if len(examples) else (0, 0)
        if times > MAX_REPEATS:
            raise BadInput(f"data.train.{i}.weight would repeat each row {times} times; the limit is {MAX_REPEATS}")
        mixed.append(np.concatenate([np.tile(examples, times), random.permutation(examples)[:extra]]))
    return mixed
