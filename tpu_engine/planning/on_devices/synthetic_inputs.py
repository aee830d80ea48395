"""Synthetic weights and columns cost a step what real ones would, and need no checkpoint, reference or sampler."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from tpu_engine.data.rows import Rows
from tpu_engine.methods.objective import objective_for
from tpu_engine.recipe import Recipe
from tpu_engine.training.step import shardings


def random_like(abstract: Any) -> Any:
    """Fill a tree of abstract arrays with small random numbers, near 1 for a norm. Each is created sharded."""

    def draw(path: Any, like: jax.ShapeDtypeStruct) -> Array:
        mean = 1 if "norm" in jax.tree_util.keystr(path) else 0
        return jax.jit(partial(_noise, like.shape, like.dtype), out_shardings=shardings(like))(mean)

    return jax.tree.map_with_path(draw, abstract)


def _noise(shape: tuple[int, ...], dtype: Any, mean: Array) -> Array:
    return (mean + 0.02 * jax.random.normal(jax.random.key(0), shape)).astype(dtype)


@dataclass(frozen=True)
class SyntheticRows:
    """These are the prepared rows, with zeros for a reference's scores.

    A method that samples gets answers of full length.
    """

    recipe: Recipe
    rows: Rows

    def take(self, indices: np.ndarray, width: int) -> dict[str, np.ndarray]:
        objective = objective_for(self.recipe)
        columns = self.rows.take(indices, width)
        if sampling := objective.sampling(self.recipe, (0,)):
            for row in np.flatnonzero(indices >= 0):
                prompt = int(self.rows.lengths[indices[row]])
                length = min(sampling.max_new_tokens, (width - prompt) // sampling.group)
                answers = (row, slice(prompt, prompt + sampling.group * length))
                columns["segments"][answers] = 1
                columns["supervised"][answers] = True
                columns["positions"][answers] = prompt + np.tile(np.arange(length), sampling.group)
                columns["branches"][answers] = np.repeat(np.arange(sampling.group) + 1, length)
        return columns | {name: np.zeros((len(indices), width), np.float32) for name in objective.extra_columns}
