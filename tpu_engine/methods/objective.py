"""What the loop and the evaluation ask of a method: a loss, and a feed that prepares its batches without gradient."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tpu_engine.data.rows import Rows
from tpu_engine.hardware.sharding import constrain
from tpu_engine.methods.batches import Batch, load_batch, pass_shape
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.inputs import Branches, Images, Tokens
from tpu_engine.models.setup import Setup, Weights
from tpu_engine.protocol.job import Job
from tpu_engine.weights.sharded_model import ShardedModel


class Mean(NamedTuple):
    """A sum and its weight for each example, in `by_example`'s places.

    They are divided once, over a whole step or evaluation, so no split of the rows changes the result.
    """

    total: Any
    weight: Any


Means = dict[str, Mean]


class Objective(ABC):
    """Subclasses are frozen dataclasses, so that compiled functions take them as static."""

    @abstractmethod
    def loss(self, model: Decoder, batch: Batch, key: Array | None) -> Means:
        """`loss` is trained and the rest is logged. `key` drives dropout, and is None in evaluation."""

    def balance(self, batch: Batch) -> Batch:
        """Add what depends on all the passes of a step."""
        return batch

    def settle(self, means: Means) -> Means:
        """An evaluation's scores, from those of all its examples."""
        return means

    def feed(self, job: Job, model: ShardedModel, rows: Rows, training: bool = False) -> "Feed":
        return Feed(self, model, rows)

    def export_feed(self, job: Job, model: ShardedModel, rows: Rows) -> "Feed":
        """One whose `loss` is a function of the weights alone, to compare an export with the trainer."""
        return self.feed(job, model, rows)

    @property
    def extra_columns(self) -> tuple[str, ...]:
        """The float32 columns that the feed adds to those of the prepared rows."""
        return ()

    @property
    def follow_every(self) -> int | None:
        """How often the training state's `reference` becomes a copy of the trained weights."""
        return None


class Feed:
    """Prepared rows, as they are."""

    updates = 1  # For each batch.

    def __init__(self, objective: Objective, model: ShardedModel, rows: Rows) -> None:
        self.objective, self.model, self.rows = objective, model, rows
        self.shape = pass_shape(len(rows), rows.width, model.recipe.train, model.setup)

    def take(self, indices: np.ndarray, width: int) -> dict[str, np.ndarray]:
        return self.rows.take(indices, width)

    def load(self, indices: np.ndarray, passes: int = 1) -> Any:
        """What needs no weights. Another thread calls this, a step ahead."""
        return load_batch(self, indices, (passes, *self.shape), self.model.setup)

    def complete(self, loaded: Any, weights: Weights, reference: Weights, step: int) -> tuple[Batch, dict[str, Any]]:
        """The step's batch, and anything to log of it."""
        return loaded, {}

    def measure(self, loaded: Any, weights: Weights) -> Means:
        """For evaluation: flat arrays, with an entry for each example."""
        means = jax.device_get(_measure(self.model.setup, self.objective, weights, loaded))
        return jax.tree.map(lambda x: x[means["loss"].weight > 0], means)


@partial(jax.jit, static_argnums=(0, 1))
def _measure(setup: Setup, objective: Objective, weights: Weights, batch: Batch) -> Means:
    means = objective.loss(Decoder(setup, weights), jax.tree.map(lambda x: x[0], objective.balance(batch)), None)
    return jax.tree.map(lambda x: constrain(x, setup.mesh), means)


def run(model: Decoder, batch: Batch, key: Array | None, branches: Branches | None = None) -> tuple[Array, Array]:
    """Hidden states, and the model's own penalty for each example, which an objective adds for each unit of weight."""
    images = Images(batch["patches"], batch["places"]) if "patches" in batch else None
    sides = (batch["source_at"], batch["target_at"]) if "source_at" in batch else None
    tokens = Tokens(batch["ids"], batch["positions"], batch["segments"], branches, images, sides)
    if key is None or not model.setup.arch.has_penalty:  # Evaluation has no penalty.
        return model(tokens, key), jnp.zeros(())
    (hidden, penalties), labels = model.with_penalty(tokens, key), batch["supervised"]
    return hidden, by_example(penalties * labels, batch) / jnp.maximum(by_example(labels, batch), 1)


def by_example(values: Array, batch: Batch) -> Array:
    """[rows, length] to [rows, length]: the sum over a row's first example at place 0, its second at 1, and so on."""
    add = partial(jax.ops.segment_sum, num_segments=values.shape[1])  # Padding becomes -1, which is dropped.
    return jax.vmap(add)(values.astype(jnp.float32), batch["segments"] - 1)
