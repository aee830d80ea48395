"""What a host does for each kind of job. A job that is already done returns its result."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import jax

from tpu_engine import runs, store
from tpu_engine.data.rows import Rows
from tpu_engine.errors import PodtuneError
from tpu_engine.evaluation.scorecard import evaluate
from tpu_engine.job import Job
from tpu_engine.model import Model
from tpu_engine.models.layers import Weights
from tpu_engine.objectives import objective_for
from tpu_engine.planning.search import plan
from tpu_engine.sharding import any_process
from tpu_engine.source import pin_source
from tpu_engine.training.checkpoints import Unreadable, read_item
from tpu_engine.training.loop import fit
from tpu_engine.weights.convert import convert
from tpu_engine.weights.export import export


def run(job: Job, devices: Sequence[Any] | None = None) -> dict[str, Any]:
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax warns of its own inner workings.
    if job.stage == "devices":
        return {"devices": jax.device_count()}
    if job.stage == "convert":
        return {"dtype": convert(pin_source(job.recipe.model), job.converted)["dtype"]}
    if job.stage == "plan":
        return plan(job)
    if (result := runs.finished(job)) is not None:
        return result
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        # Preempted hosts lose their disks, so a remote store keeps their programs.
        local, remote = store.cache_dir("compiled"), store.join(job.recipe.store, "compiled")
        jax.config.update("jax_compilation_cache_dir", str(local) if store.is_local(remote) else remote)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    model = Model.open(job.recipe, job.converted, devices or jax.devices(), training=job.stage == "train")
    result, outputs = {"train": _train, "evaluate": _evaluate, "export": _export}[job.stage](job, model)
    any_process(False)
    if job.run_dir and jax.process_index() == 0:
        runs.write_record(job.run_dir, job.stage, runs.stage_inputs(job), result, outputs)
    return result


Done = tuple[dict[str, Any], tuple[str, ...]]
"""A stage's result, and the folders of the run that it made."""


def _train(job: Job, model: Model) -> Done:
    result = fit(job, model, objective_for(job.recipe))
    return result, (f"checkpoints/{result['final_step']}",)


def _evaluate(job: Job, model: Model) -> Done:
    return evaluate(job, model, lambda: _final_weights(job, model)), ()


def _export(job: Job, model: Model) -> Done:
    assert job.train_data
    feed = objective_for(job.recipe).export_feed(job, model, Rows(job.eval_data or job.train_data))
    result = export(feed, lambda: _final_weights(job, model), job.converted, job.run_dir)
    return result, ("model", "adapter") if job.recipe.model.lora else ("model",)


def _final_weights(job: Job, model: Model) -> Weights:
    try:
        if (trained := runs.read_record(job.run_dir, "train", None, check_files=False)) is None:
            raise Unreadable(f"{job.run_dir} has no finished training")
        return read_item(store.join(job.run_dir, "checkpoints"), trained["final_step"], "weights", model.trained())
    except Unreadable as error:
        if jax.process_index() == 0:  # The train stage then looks again, and goes back to the last whole one.
            store.remove(runs.record_path(job.run_dir, "train"))
        raise PodtuneError(f"{error}. The same command trains again from the last whole checkpoint.") from error
