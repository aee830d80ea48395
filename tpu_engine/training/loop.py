"""The one `fit`."""

import contextlib
import math
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from tpu_engine.data.rows import Rows
from tpu_engine.errors import PodtuneError, Stopped
from tpu_engine.job import emit
from tpu_engine.model import Model
from tpu_engine.objectives.base import Batch, Objective
from tpu_engine.sharding import any_process
from tpu_engine.training import batches, throughput
from tpu_engine.training.checkpoints import Checkpoints
from tpu_engine.training.metrics import Metrics
from tpu_engine.training.optimizer import learning_rate
from tpu_engine.training.step import abstract_state, first_state, train_step


def fit(model: Model, objective: Objective, rows: Rows, converted: str, run_dir: str) -> dict[str, Any]:
    """Train to the last step, from the newest checkpoint if there is one."""
    recipe, train = model.recipe, model.recipe.train
    steps, shape = batches.total_steps(train, len(rows)), batches.batch_shape(rows, train, model.setup)
    model = model.with_remat(*shape)

    def load(step: int) -> Batch:
        indices = batches.step_rows(step, len(rows), train.batch_size, recipe.seed)
        return batches.load_batch(rows, indices, (train.accumulation, *shape), model.setup)

    with _stop_requests(train.time_limit) as stop_reason:
        checkpoints = Checkpoints(run_dir, train.keep_checkpoints)
        resumed, state = checkpoints.newest(abstract_state(model))
        state = state or first_state(model, model.load_start(converted))
        frozen, run_step = model.load_frozen(converted), train_step(model, objective)
        metrics, todo = Metrics(recipe, run_dir, resumed, steps), range(resumed + 1, steps + 1)
        emit("log", level="info", message=_describe(model, resumed, steps, shape))
        try:
            clock = time.perf_counter()
            for step, batch in zip(todo, batches.prefetched(load, todo), strict=True):
                rate = learning_rate(train, step, steps)
                state, found = run_step(state, frozen, batch, np.float32(rate), np.int32(recipe.seed), np.int32(step))
                row = {name: value.item() for name, value in jax.device_get(found).items()}
                if not (math.isfinite(row["loss"]) and math.isfinite(row["grad_norm"])):
                    raise PodtuneError(
                        f"step {step} is not finite: loss {row['loss']}, gradient norm {row['grad_norm']}. "
                        "Earlier checkpoints are kept; a lower train.learning_rate may help."
                    )
                flops = throughput.step_flops(model, row["tokens"], row["supervised_tokens"], row.pop("attended"))
                clock, seconds = (now := time.perf_counter()), now - clock
                if step % train.log_every == 0 or step == steps:
                    speed = throughput.speed(model, row["tokens"], flops, seconds)
                    metrics.log({"step": step, **row, "learning_rate": rate, **speed})
                stopping = step < steps and any_process(bool(stop_reason()))
                if stopping or step == steps or step % train.save_every == 0:
                    metrics.flush()
                    checkpoints.save(step, state)
                if stopping:
                    reason = stop_reason() or "another host's request"
                    raise Stopped(f"Stopped by {reason} after step {step} of {steps}. The same command resumes.")
        except PodtuneError:  # Raised on every process alike, so they can all wait for the save in flight.
            checkpoints.close()
            metrics.close()
            raise
        checkpoints.close()
        metrics.close()
    return {"steps": steps, "resumed_from": resumed or None, "reference_seconds": 0.0}


@contextlib.contextmanager
def _stop_requests(time_limit: float | None) -> Iterator[Callable[[], str | None]]:
    """Yields a function that says why this process should save and stop, if it should."""
    signals: list[int] = []
    deadline = time.monotonic() + (time_limit or math.inf)
    previous = signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    try:
        yield lambda: "the time limit" if time.monotonic() > deadline else "SIGTERM" if signals else None
    finally:
        signal.signal(signal.SIGTERM, previous)


def _describe(model: Model, resumed: int, steps: int, shape: tuple[int, int]) -> str:
    setup, trained = model.setup, sum(x.size for x in model.trained().values())
    return (
        f"Training {trained:,} weights for steps {resumed + 1} to {steps}, {shape[0]} x {shape[1]} tokens a pass, on "
        f"{setup.mesh.size} {setup.mesh.devices.flat[0].device_kind} {dict(setup.mesh.shape)}; "
        f"{setup.dtype}, {setup.attention} attention, remat {setup.remat}."
    )
