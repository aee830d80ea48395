"""The objective's own scores on prepared rows."""

import math

import jax
import numpy as np

from tpu_engine.errors import PodtuneError
from tpu_engine.methods.batches import prefetched
from tpu_engine.methods.objective import Feed, Means
from tpu_engine.models.setup import Weights


def measure(feed: Feed, weights: Weights, most: int | None = None) -> Means:
    """Each example's sums, once each on any mesh, in the rows' order. `most` takes that many rows, spread evenly."""
    indices = np.arange(0, len(feed.rows), math.ceil(len(feed.rows) / most) if most else 1)
    parts = np.split(indices, range(feed.shape[0], len(indices), feed.shape[0]))
    found = [feed.measure(loaded, weights) for loaded in prefetched(feed.load, parts)]
    means = jax.tree.map(lambda *arrays: np.concatenate(arrays, dtype=np.float64), *found)
    if broken := [name for name, mean in means.items() if not np.isfinite(mean.total).all()]:
        raise PodtuneError(f"the model's {broken[0]} on the evaluation rows is not finite")
    return feed.objective.settle(means)
