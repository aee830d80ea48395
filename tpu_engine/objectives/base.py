"""What the loop and the evaluation ask of a method."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from tpu_engine.models.attention import Branches, Tokens
from tpu_engine.models.decoder import Decoder

Batch = dict[str, Array]
"""The columns of `data.rows.Rows.take`, each [rows, length]."""


class Loss(NamedTuple):
    """Sums, never means: they are divided by `weight` once, over the whole step, so no split changes the result."""

    total: Array
    weight: Array
    metrics: dict[str, Array]


class Objective(ABC):
    """Subclasses are frozen dataclasses, so that compiled functions take them as static."""

    @abstractmethod
    def loss(self, model: Decoder, batch: Batch, key: Array | None) -> Loss:
        """`key` drives dropout, and is None in evaluation."""

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        """An evaluation's scores, from the weighted means of the loss and the metrics."""
        return means


def run(model: Decoder, batch: Batch, key: Array | None, branches: Branches | None = None) -> tuple[Array, Array]:
    """Hidden states, and the model's own penalty, which an objective adds once for each unit of its weight."""
    return model(Tokens(batch["ids"], batch["positions"], batch["segments"], branches), key), jnp.zeros(())
