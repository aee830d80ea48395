"""The trainer holds a training job's state on its devices, and the steps that are queued there."""

import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from tpu_engine.data.rows import Rows
from tpu_engine.errors import PodtuneError
from tpu_engine.evaluation.intervals import point_scores
from tpu_engine.evaluation.scorecard import score_held_out
from tpu_engine.methods.batches import prefetched
from tpu_engine.methods.objective import BatchSource, Objective
from tpu_engine.methods.other_models import loading_once
from tpu_engine.models.setup import Weights
from tpu_engine.protocol.stages.train import TrainJob
from tpu_engine.storage.runs import MetricsRow
from tpu_engine.training import throughput
from tpu_engine.training.checkpoints import Checkpoints
from tpu_engine.training.optimizer import learning_rate
from tpu_engine.training.resume import resume
from tpu_engine.training.row_order import step_rows, total_steps
from tpu_engine.training.selection import Selection
from tpu_engine.training.step import TrainState, abstract_state, first_state, train_step, with_synced_reference
from tpu_engine.weights.sharded_model import ShardedModel


class _QueuedStep(NamedTuple):
    step: int
    began: float
    batch_seconds: float  # Its batch was ready so long after that.
    updates: list[dict[str, jax.Array]]  # The devices may still be computing these metrics of each update.
    logged: MetricsRow


class Trainer:
    state: TrainState
    frozen: Weights
    earlier_steps: int  # The runs that this one goes on from took so many. Random draws and epochs count on from there.

    def __init__(self, job: TrainJob, model: ShardedModel, objective: Objective) -> None:
        """The batch sources are made before any weights load: a reference may need all the memory there is."""
        assert job.train_data
        self.job = job
        self.objective = objective
        self.held_out = None
        with loading_once():
            self.source = objective.batch_source(job, model, Rows(job.train_data), training=True)
            if job.eval_data and job.recipe.evaluate.every:
                self.held_out = objective.batch_source(job, model, Rows(job.eval_data))
        self.model = model.for_rows(self.source.rows).with_remat(*self.source.shape)
        self.steps = total_steps(job.recipe.train, len(self.source.rows))
        self.run_step = train_step(self.model, objective)
        self.queued: list[_QueuedStep] = []
        self.steps_done = 0  # Queued steps count too.

    def restore(self, checkpoints: Checkpoints) -> tuple[int, Selection]:
        """Load the weights, from a checkpoint if there is one. Returns its step, and the scores up to there."""
        self.frozen = self.model.load_frozen(self.job.converted)
        like = abstract_state(self.model, self.objective)
        point = resume(self.job, checkpoints, like, self.steps, self.held_out_scores)
        self.state = point.state or first_state(self.model, self.objective, self.model.load_start(self.job.converted))
        self.earlier_steps = point.earlier_steps
        self.steps_done = point.step
        return point.step, point.selection

    def batches(self, after: int) -> Iterator[tuple[int, Any]]:
        """Yield each step's number, with the part of its batch that is loaded ahead."""
        recipe = self.job.recipe
        seed = recipe.seed if recipe.train.shuffle else None
        epoch_steps = math.ceil(len(self.source.rows) / recipe.train.rows)
        skipped = math.ceil(self.earlier_steps / epoch_steps) * epoch_steps  # Every run starts a new epoch.

        def load(step: int) -> Any:
            indices = step_rows(skipped + step, len(self.source.rows), recipe.train.rows, seed)
            return self.source.load(indices, self.source.passes)

        steps = range(after + 1, self.steps + 1)
        return zip(steps, prefetched(load, steps), strict=True)

    def queue(self, step: int, loaded: Any) -> None:
        """Start a step. This returns before the devices have done the work."""
        recipe = self.job.recipe
        began = time.perf_counter()
        rate = learning_rate(recipe.train, step, self.steps)
        number = self.earlier_steps + step
        self._tell(self.source)
        batch, logged = self.source.complete(loaded, self.frozen | self.state.weights, self.state.reference, number)
        batch_seconds = time.perf_counter() - began
        scalars = (np.float32(rate), np.int32(recipe.seed), np.int32(number))
        updates = []
        for _ in range(self.source.updates):
            self.state, metrics = self.run_step(self.state, self.frozen, batch, *scalars)
            updates.append(metrics)
        sync_every = self.objective.sync_reference_every
        if sync_every and number % sync_every == 0:
            self.state = with_synced_reference(self.state)
        self.queued.append(_QueuedStep(step, began, batch_seconds, updates, {"learning_rate": rate, **logged}))
        self.steps_done = step

    def steps_between_waits(self) -> int:
        if self.source.waits_for_devices:
            return 1
        return throughput.steps_between_waits(self.model, self.source.passes * math.prod(self.source.shape))

    def wait(self) -> list[MetricsRow]:
        """Wait for the queued steps, and return their metrics. They share equally the time that they took together."""
        results = jax.device_get([each.updates for each in self.queued])
        seconds = (time.perf_counter() - self.queued[0].began) / len(self.queued)
        rows = [self._metrics(each, found, seconds) for each, found in zip(self.queued, results, strict=True)]
        self.queued = []
        return rows

    def held_out_scores(self, weights: Weights) -> dict[str, float]:
        assert self.held_out
        self._tell(self.held_out)
        with_answers = bool(self.job.recipe.evaluate.metrics)
        return point_scores(score_held_out(self.job, self.held_out, self.frozen | weights, with_answers).counts)

    def reference_seconds(self) -> float:
        return sum(source.reference_seconds for source in (self.source, self.held_out) if source)

    def describe(self, resumed: int) -> str:
        setup = self.model.setup
        trained = sum(x.size for x in self.model.trained().values())
        rows, width = self.source.shape
        return (
            f"Training {trained:,} weights for steps {resumed + 1} to {self.steps}, {self.source.passes} pass(es) of "
            f"{rows} x {width} tokens a step, on "
            f"{setup.mesh.size} {setup.mesh.devices.flat[0].device_kind} {dict(setup.mesh.shape)}; "
            f"{setup.dtype}, {setup.attention} attention, remat {setup.remat}."
        )

    def _tell(self, source: BatchSource) -> None:
        source.steps_done = self.steps_done
        source.steps = self.steps

    def _metrics(self, queued: _QueuedStep, results: list[dict[str, np.ndarray]], seconds: float) -> MetricsRow:
        """A step's row describes its first update. Only clipping is of the last, since the first has none."""
        updates = [{name: value.item() for name, value in result.items()} for result in results]
        for update in updates:
            _check_finite(queued.step, update["loss"], update["grad_norm"])
        row = {name: value for name, value in updates[0].items() if not math.isnan(value)}
        if "clipped" in row:
            row["clipped"] = updates[-1]["clipped"]
        attended = row.pop("attended")
        flops = len(updates) * throughput.step_flops(self.model, row["tokens"], row["supervised_tokens"], attended)
        speed = throughput.speed(self.model, row["tokens"], flops, seconds)
        if self.source.waits_for_devices:
            speed["updating_seconds"] = seconds - queued.batch_seconds
        return {"step": queued.step, **row, **queued.logged, **speed}


def _check_finite(step: int, loss: float, grad_norm: float) -> None:
    if not (math.isfinite(loss) and math.isfinite(grad_norm)):
        raise PodtuneError(
            f"step {step} is not finite: loss {loss}, gradient norm {grad_norm}. "
            "Earlier checkpoints are kept; a lower train.learning_rate may help."
        )
