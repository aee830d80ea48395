"""The training loop and the evaluation ask two things of a method: a loss, and a source of batches for it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.stages import Traced

from tpu_engine.data.rows import Rows
from tpu_engine.errors import BadInput
from tpu_engine.generation.sequences import Sampling
from tpu_engine.hardware.sharding import constrain
from tpu_engine.methods.batches import Batch, columns_and_models, load_batch, pass_shape, step_widths
from tpu_engine.methods.registry import method_of
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.setup import Setup, Weights
from tpu_engine.protocol.job import RunJob
from tpu_engine.recipe import Recipe
from tpu_engine.storage.answers import ScoredAnswer
from tpu_engine.storage.rollouts import Episode
from tpu_engine.storage.runs import MetricsRow
from tpu_engine.weights.sharded_model import ShardedModel, bytes_per_device


class Mean(NamedTuple):
    """A mean is kept as a sum and its weight for each example, laid out as `by_example` gives them.

    They are divided once, over a whole step or evaluation, so no split of the rows changes the result.
    """

    total: Any
    weight: Any


Means = dict[str, Mean]


class Objective(ABC):
    """An objective is a method's arithmetic. Compiled functions take it as static, so it must be hashable."""

    @abstractmethod
    def loss(self, model: Decoder, batch: Batch, key: Array | None) -> Means:
        """Compute the means of one pass: `loss` is trained and the rest is logged. `key` drives dropout."""

    def with_step_columns(self, model: Decoder, batch: Batch) -> Batch:
        """Return the batch with any columns that depend on all the passes of a step."""
        return batch

    def evaluation_scores(self, means: Means) -> Means:
        """Compute an evaluation's scores from the means of all its examples."""
        return means

    def batch_source(self, job: RunJob, model: ShardedModel, rows: Rows, training: bool = False) -> "BatchSource":
        return BatchSource(self, model, rows)

    def precompute(self, job: RunJob, model: ShardedModel, rows: Rows) -> None:  # noqa: B027
        """Store whatever `batch_source` would load another model for, while the devices have room for that one."""

    def sampling(self, recipe: Recipe, stop_ids: tuple[int, ...]) -> Sampling | None:
        """Say how each step samples from the model, if it does."""
        return None

    def updates(self, recipe: Recipe) -> int:
        """Count the optimizer's updates on each batch."""
        return 1

    @property
    def trace_reference(self) -> Callable[[Setup, Weights, Batch], Traced] | None:
        """If a reference scores the batches, this traces the function that does so, for a plan to compile."""
        return None

    @property
    def extra_columns(self) -> tuple[str, ...]:
        """The batch source adds these float32 columns to those of the prepared rows."""
        return ()

    @property
    def list_columns(self) -> dict[str, int]:
        """The batch source adds these int32 columns too, which have so many entries for each token."""
        return {}

    @property
    def models_in_batch(self) -> tuple[str, ...]:
        """The batch source adds the method's other models under these names, for the loss to run."""
        return ()

    @property
    def sync_reference_every(self) -> int | None:
        """After so many steps, the training state's `reference` becomes a copy of the trained weights again."""
        return None


def objective_for(recipe: Recipe) -> Objective:
    objective = method_of(recipe).objective(recipe)
    if not isinstance(objective, Objective):
        found = type(objective).__name__
        raise BadInput(f"method: the objective of {recipe.method} must be an instance of Objective, not of {found}")
    if not isinstance(objective, Hashable):
        raise BadInput(f"method: the objective of {recipe.method} cannot be hashed; use @dataclass(frozen=True)")
    return objective


def means_of(objective: Objective, model: Decoder, batch: Batch, key: Array | None) -> Means:
    """Run the objective's loss on one pass. A result that training or evaluation could not use is refused."""
    means = objective.loss(model, batch, key)
    source = f"method: {type(objective).__name__}.loss"
    if not (isinstance(means, dict) and "loss" in means):
        raise BadInput(f"{source} must return a dict with a Mean under 'loss'")
    for name, mean in means.items():
        if not (isinstance(mean, Mean) and np.shape(mean.total) == np.shape(mean.weight) == batch["segments"].shape):
            raise BadInput(f"{source} must give '{name}' as a Mean of each example's sums, such as by_example makes")
    return means


class BatchSource:
    """This source gives prepared rows as they are. Subclasses add a reference's scores, or sampled answers."""

    updates = 1  # The optimizer makes so many updates on each batch.
    waits_for_devices = False  # If a batch needs the last step's weights, no step can be queued ahead.
    reference_seconds = 0.0  # A reference took this long to score the rows.
    steps_done = 0  # The trainer keeps this and the next up to date.
    steps = 0
    episodes: Sequence[Episode] = ()  # If the last batch was made of rewarded answers, these are the answers.

    def __init__(self, objective: Objective, model: ShardedModel, rows: Rows, others: Batch | None = None) -> None:
        """`others` has a `BatchModel` for each of the objective's `models_in_batch`."""
        self.objective = objective
        self.scored_answers: list[ScoredAnswer] = []  # If `measure` grades sampled answers, it adds them here.
        self.others = others or {}
        self.model = model
        self.rows = rows
        train = model.recipe.train
        step_rows = min(train.rows, len(rows))
        width = method_of(model.recipe).row_width(model.recipe, rows.width)
        if train.accumulation is None:
            passes = model.fewest_passes(step_rows, width, beside=bytes_per_device(self.others))
            train = train.model_copy(update={"accumulation": passes})
        self.passes = train.passes
        self.shape = pass_shape(len(rows), width, train, model.setup)
        self.widths = step_widths(rows.lengths, step_rows, model.setup)

    def take(self, indices: np.ndarray, width: int) -> dict[str, np.ndarray]:
        return self.rows.take(indices, width)

    def load(self, indices: np.ndarray, passes: int = 1) -> Any:
        """Load the part of a batch that needs no weights. Another thread calls this, a step ahead."""
        longest = self.rows.lengths[indices].max()
        width = next(width for width in self.widths if width >= longest)
        return load_batch(self, indices, (passes, self.shape.rows, width), self.model.setup) | self.others

    def complete(self, loaded: Any, weights: Weights, reference: Weights, step: int) -> tuple[Batch, MetricsRow]:
        """Return the step's batch, and anything to log of it."""
        return loaded, {}

    def measure(self, loaded: Any, weights: Weights) -> Means:
        """Score a batch for an evaluation, as flat arrays with an entry for each example."""
        means = jax.device_get(measure_batch(self.model.setup, self.objective, weights, loaded))
        is_example = means["loss"].weight > 0
        return jax.tree.map(lambda x: x[is_example], means)


@partial(jax.jit, static_argnums=(0, 1))
def measure_batch(setup: Setup, objective: Objective, weights: Weights, batch: Batch) -> Means:
    model = Decoder(setup, weights)
    columns, others = columns_and_models(objective.with_step_columns(model, batch))
    means = means_of(objective, model, jax.tree.map(lambda x: x[0], columns) | others, None)
    return jax.tree.map(lambda x: constrain(x, setup.mesh), means)
