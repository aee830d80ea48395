"""The one `fit`."""

import contextlib
import math
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from tpu_engine.data.rows import Rows
from tpu_engine.errors import PodtuneError, Stopped, StopReason
from tpu_engine.evaluation.intervals import point_scores
from tpu_engine.evaluation.scorecard import held_out_counts
from tpu_engine.hardware.sharding import any_process
from tpu_engine.methods import batches
from tpu_engine.methods.objective import Objective
from tpu_engine.models.setup import Weights
from tpu_engine.protocol.events import LogEvent, emit
from tpu_engine.protocol.job import Job
from tpu_engine.storage import store
from tpu_engine.training import throughput
from tpu_engine.training.checkpoints import Checkpoints, read_facts
from tpu_engine.training.metrics import Metrics
from tpu_engine.training.optimizer import learning_rate
from tpu_engine.training.resume import resume
from tpu_engine.training.step import State, abstract_state, first_state, followed, train_step
from tpu_engine.weights.sharded_model import ShardedModel

PROFILED = (3, 5)  # The first and the last of a job's steps; those before them compile and warm up.


class Started(NamedTuple):
    step: int
    at: float
    updates: list[dict[str, jax.Array]]
    logged: dict[str, Any]


def fit(job: Job, model: ShardedModel, objective: Objective) -> dict[str, Any]:
    """Train to the last step, from the newest checkpoint if there is one."""
    assert job.train_data
    recipe, train, rows, began = job.recipe, job.recipe.train, Rows(job.train_data), time.monotonic()
    # The feeds come first: a reference may need all the memory that training takes later.
    feed = objective.feed(job, model, rows, training=True)
    held_out = objective.feed(job, model, Rows(job.eval_data)) if job.eval_data and recipe.evaluate.every else None
    reference_seconds = time.monotonic() - began if recipe.method == "dpo" else 0.0
    steps, model = batches.total_steps(train, len(rows)), model.with_remat(*feed.shape)
    run_step = train_step(model, objective)

    def load(step: int) -> Any:
        seed = recipe.seed if train.shuffle else None
        return feed.load(batches.step_rows(step, len(rows), train.batch_size, seed), train.passes)

    def advance(state: State, loaded: Any, step: int) -> tuple[State, Started]:
        """Returns before the devices have done the work."""
        start, rate = time.perf_counter(), learning_rate(train, step, steps)
        batch, logged = feed.complete(loaded, frozen | state.weights, state.reference, step)
        updates = []
        for _ in range(feed.updates):
            state, found = run_step(state, frozen, batch, np.float32(rate), np.int32(recipe.seed), np.int32(step))
            updates.append(found)
        if objective.follow_every and step % objective.follow_every == 0:
            state = followed(state)
        return state, Started(step, start, updates, {"learning_rate": rate, **logged})

    def score(weights: Weights) -> dict[str, float]:
        assert held_out
        return point_scores(held_out_counts(job, held_out, frozen | weights))

    with contextlib.ExitStack() as stack:
        stop_reason = stack.enter_context(_stop_requests(began + (train.time_limit or math.inf)))
        checkpoints = stack.enter_context(Checkpoints(job.run_dir, train.keep_checkpoints))
        frozen = model.load_frozen(job.converted)
        resumed, restored, selection = resume(job, checkpoints, abstract_state(model, objective), steps, score)
        state = restored or first_state(model, objective, model.load_start(job.converted))
        del restored
        metrics = Metrics(recipe, job.run_dir, resumed, steps)
        stack.callback(metrics.close)
        tracing = stack.enter_context(contextlib.ExitStack())
        step = resumed
        todo = range(resumed + 1, 0 if selection.out_of_patience else steps + 1)
        emit(LogEvent(message=_describe(model, resumed, steps, feed.shape)))
        queued, stride = [], throughput.steps_between_waits(model, train.passes * math.prod(feed.shape))
        for step, loaded in zip(todo, batches.prefetched(load, todo), strict=True):
            if train.profile and step - resumed == PROFILED[0]:
                tracing.enter_context(jax.profiler.trace(store.join(job.run_dir, "profile")))
            state, started = advance(state, loaded, step)
            queued.append(started)
            evaluates = held_out and selection.is_due(step, steps)
            if (step - resumed - 1) % stride and step % train.save_every and step < steps and not evaluates:
                continue
            done, queued = _wait(model, queued), []
            if step - resumed >= PROFILED[1]:
                tracing.close()
            if held_out and evaluates:
                done[-1]["eval"] = score(state.weights)
                selection.add(step, done[-1]["eval"])
            is_last = step == steps or selection.out_of_patience
            for row in done:
                if row["step"] == steps or row["step"] % train.log_every == 0 or "eval" in row:
                    metrics.log(row)
            stopping = not is_last and any_process(bool(stop_reason()))
            if stopping or is_last or step % train.save_every == 0 or selection.kept == step:
                metrics.flush()
                checkpoints.save(step, state, selection)
            if stopping:
                reason = stop_reason() or StopReason.PEER
                raise Stopped(f"Stopped by {reason} after step {step} of {steps}. The same command resumes.", reason)
            if is_last:
                break
    result = {"steps": step, "resumed_from": resumed or None, "reference_seconds": reference_seconds}
    final_step = selection.kept or step
    weights_checksum = read_facts(checkpoints.folder, final_step).checksums["weights"]
    return result | {"final_step": final_step, "digest": store.digest([final_step, weights_checksum])}


def _wait(model: ShardedModel, queued: list[Started]) -> list[dict[str, Any]]:
    """The steps' rows. They share equally the time that they took together."""
    results, rows = jax.device_get([each.updates for each in queued]), []
    seconds = (time.perf_counter() - queued[0].at) / len(queued)
    for (step, _, _, logged), found in zip(queued, results, strict=True):
        updates = [_finite(step, {name: value.item() for name, value in update.items()}) for update in found]
        row = updates[0] | {name: updates[-1][name] for name in updates[-1].keys() & {"clipped"}}
        flops = len(updates) * throughput.step_flops(
            model, row["tokens"], row["supervised_tokens"], row.pop("attended")
        )
        rows.append({"step": step, **row, **logged, **throughput.speed(model, row["tokens"], flops, seconds)})
    return rows


def _finite(step: int, row: dict[str, Any]) -> dict[str, Any]:
    if not (math.isfinite(row["loss"]) and math.isfinite(row["grad_norm"])):
        raise PodtuneError(
            f"step {step} is not finite: loss {row['loss']}, gradient norm {row['grad_norm']}. "
            "Earlier checkpoints are kept; a lower train.learning_rate may help."
        )
    return row


@contextlib.contextmanager
def _stop_requests(deadline: float) -> Iterator[Callable[[], StopReason | None]]:
    """Yields a function that says why this process should save and stop, if it should."""
    signals: list[int] = []

    def reason() -> StopReason | None:
        if time.monotonic() > deadline:
            return StopReason.TIME_LIMIT
        return StopReason.SIGNAL if signals else None

    previous = signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    try:
        yield reason
    finally:
        signal.signal(signal.SIGTERM, previous)


def _describe(model: ShardedModel, resumed: int, steps: int, shape: tuple[int, int]) -> str:
    setup, trained = model.setup, sum(x.size for x in model.trained().values())
    return (
        f"Training {trained:,} weights for steps {resumed + 1} to {steps}, {shape[0]} x {shape[1]} tokens a pass, on "
        f"{setup.mesh.size} {setup.mesh.devices.flat[0].device_kind} {dict(setup.mesh.shape)}; "
        f"{setup.dtype}, {setup.attention} attention, remat {setup.remat}."
    )
