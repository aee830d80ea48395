"""The objective measures its own scores on prepared rows."""

import math

import jax
import numpy as np

from tpu_engine.errors import PodtuneError
from tpu_engine.methods.batches import in_parts, prefetched
from tpu_engine.methods.objective import BatchSource, Means
from tpu_engine.models.setup import Weights
from tpu_engine.protocol.progress import Progress


def measure(source: BatchSource, weights: Weights, most: int | None = None) -> Means:
    """Compute each example's sums, once on any mesh, in the rows' order. `most` takes that many rows, spread evenly."""
    stride = math.ceil(len(source.rows) / most) if most else 1
    parts = in_parts(np.arange(0, len(source.rows), stride), source.shape.rows)
    progress = Progress("scoring rows", len(parts))
    found = []
    for loaded in prefetched(source.load, parts):
        found.append(source.measure(loaded, weights))
        progress.advance()
    means = jax.tree.map(lambda *arrays: np.concatenate(arrays, dtype=np.float64), *found)
    for name, mean in means.items():
        if not np.isfinite(mean.total).all():
            raise PodtuneError(f"the model's {name} on the evaluation rows is not finite")
    return source.objective.evaluation_scores(means)
