"""Every method shares this training loop."""

import contextlib
import math
import signal
import time
from collections.abc import Callable, Iterator

import jax

from tpu_engine.errors import PodtuneError, Stopped, StopReason, UserCodeFailure
from tpu_engine.hardware.sharding import any_process
from tpu_engine.methods.objective import Objective
from tpu_engine.protocol.events import LogEvent, emit
from tpu_engine.protocol.stages.train import TrainJob, TrainResult
from tpu_engine.storage import store
from tpu_engine.training.checkpoints import Checkpoints, read_facts
from tpu_engine.training.metrics import Metrics
from tpu_engine.training.selection import Selection
from tpu_engine.training.trainer import Trainer
from tpu_engine.weights.sharded_model import ShardedModel

# These count from a job's start. The steps before them compile and warm up.
FIRST_PROFILED = 3
LAST_PROFILED = 5

StopCheck = Callable[[], StopReason | None]
"""Such a function says why this process should save and stop, if it should."""


def fit(job: TrainJob, model: ShardedModel, objective: Objective) -> TrainResult:
    """Train to the last step, from the newest checkpoint if there is one."""
    train = job.recipe.train
    deadline = time.monotonic() + (train.time_limit or math.inf) - job.time_spent
    trainer = Trainer(job, model, objective)
    with Checkpoints(job.run_dir, train.keep_checkpoints) as checkpoints:
        resumed, selection = trainer.restore(checkpoints)  # SIGTERM ends this at once: there is nothing to save yet.
        carried = read_facts(checkpoints.folder, resumed).unwritten_metrics if resumed else []
        with (
            _stop_requests(deadline) as stop_reason,
            Metrics(job.recipe, job.run_dir, resumed, trainer.steps, carried) as metrics,
        ):
            emit(LogEvent(message=trainer.describe(resumed)))
            try:
                last = _train_steps(trainer, resumed, selection, checkpoints, metrics, stop_reason)
            except UserCodeFailure as failure:
                raise PodtuneError(
                    f"{failure}. {_save_for_later(trainer, selection, checkpoints, metrics)}"
                ) from failure
    final_step = selection.kept or last
    checksum = read_facts(checkpoints.folder, final_step).checksums["weights"]
    return TrainResult(
        steps=last,
        resumed_from=resumed or None,
        reference_seconds=trainer.reference_seconds(),
        final_step=final_step,
        digest=store.digest([final_step, checksum]),
    )


def _train_steps(
    trainer: Trainer,
    resumed: int,
    selection: Selection,
    checkpoints: Checkpoints,
    metrics: Metrics,
    stop_reason: StopCheck,
) -> int:
    """Queue steps and, now and then, wait for them, evaluate, log and save. Returns the last step that was trained."""
    if selection.out_of_patience:
        return resumed
    train = trainer.job.recipe.train
    wait_every = trainer.steps_between_waits()
    saved_at = time.monotonic()
    with contextlib.ExitStack() as profiling:
        for step, loaded in trainer.batches(after=resumed):
            if train.profile and step - resumed == FIRST_PROFILED:
                profiling.enter_context(jax.profiler.trace(store.join(trainer.job.run_dir, "profile")))
            trainer.queue(step, loaded)
            metrics.log_episodes(step, trainer.source.episodes)

            is_wait_due = (step - resumed - 1) % wait_every == 0 or step == trainer.steps
            is_save_due = step % train.save_every == 0
            is_evaluation_due = trainer.held_out is not None and selection.is_due(step, trainer.steps)
            if not (is_wait_due or is_save_due or is_evaluation_due):
                continue

            rows = trainer.wait()
            if step - resumed >= LAST_PROFILED:
                profiling.close()
            try:
                if is_evaluation_due:
                    rows[-1]["eval"] = trainer.held_out_scores(trainer.state.weights)
                    selection.add(step, rows[-1]["eval"])
            finally:  # The step is still saved if a reward fails on the held-out rows.
                for row in rows:
                    if row["step"] == trainer.steps or row["step"] % train.log_every == 0 or "eval" in row:
                        metrics.log(row)

            is_last = step == trainer.steps or selection.out_of_patience
            wants_stop = not is_last and stop_reason() is not None
            is_save_asked = any_process(wants_stop or _has_interval_passed(train.save_interval, saved_at))
            must_stop = is_save_asked and any_process(wants_stop)
            if is_save_due or is_save_asked or is_last or selection.kept == step:
                checkpoints.save(step, trainer.state, selection, metrics.unwritten())
                saved_at = time.monotonic()
            if must_stop or is_last:
                checkpoints.wait()  # SIGTERM is still caught here.
            if must_stop:
                reason = stop_reason() or StopReason.PEER
                message = f"Stopped by {reason} after step {step} of {trainer.steps}. Running it again resumes."
                raise Stopped(message, reason)
            if is_last:
                return step
    return resumed


def _save_for_later(trainer: Trainer, selection: Selection, checkpoints: Checkpoints, metrics: Metrics) -> str:
    """Save the last step that was trained, and say how to go on from it."""
    step = trainer.steps_done
    if not step:
        return "No step was trained"
    checkpoints.wait()
    if step not in checkpoints.steps():
        checkpoints.save(step, trainer.state, selection, metrics.unwritten())
        checkpoints.wait()
    return (
        f"Step {step} of {trainer.steps} is saved, and running the recipe again resumes there. Changed code makes a "
        f"new run: to have that go on from this step, set train.start_from to {checkpoints.folder}/{step} and "
        "train.keep_schedule to true"
    )


def _has_interval_passed(interval: float | None, since: float) -> bool:
    """Only the first process's clock counts, and the others hear its answer."""
    return interval is not None and jax.process_index() == 0 and time.monotonic() - since >= interval


@contextlib.contextmanager
def _stop_requests(deadline: float) -> Iterator[StopCheck]:
    """During the block, SIGTERM only asks for a stop."""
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
