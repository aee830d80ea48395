"""What a host does for each kind of job. A job that is already done returns its result."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import jax

from tpu_engine import runs, store
from tpu_engine.data.rows import Rows
from tpu_engine.data.tokenizer import load_tokenizer
from tpu_engine.evaluation import answers, evaluate
from tpu_engine.hub import pin_model
from tpu_engine.job import Job
from tpu_engine.model import Model
from tpu_engine.models.layers import Weights
from tpu_engine.objectives import objective_for
from tpu_engine.sharding import any_process
from tpu_engine.training.batches import total_steps
from tpu_engine.training.checkpoints import Unreadable, read_item
from tpu_engine.training.loop import fit
from tpu_engine.weights.convert import convert
from tpu_engine.weights.export import export


def run(job: Job, devices: Sequence[Any] | None = None) -> dict[str, Any]:
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax warns of its own inner workings.
    if job.stage == "devices":
        return {"devices": jax.device_count()}
    if job.stage == "convert":
        return {"dtype": convert(pin_model(job.recipe.model.source, job.recipe.model.revision), job.converted)["dtype"]}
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
    assert job.train_data
    result = fit(model, objective_for(job.recipe), Rows(job.train_data), job.converted, job.run_dir)
    return result, (f"checkpoints/{result['steps']}",)


def _evaluate(job: Job, model: Model) -> Done:
    """Of the base, and of the tuned model if the job has a run."""
    recipe, result = job.recipe, {}
    frozen = model.load_frozen(job.converted)
    models = {"base": lambda: model.load_start(job.converted), "tuned": lambda: _final_weights(job, model)}
    if recipe.evaluate.prompts:
        tokenizer = load_tokenizer(pin_model(store.join(job.converted, "source")).side_folder(), recipe.data)
    for name in models if job.run_dir else ["base"]:
        weights = frozen | models[name]()
        scores: dict[str, Any] = {}
        if job.eval_data:
            scores |= evaluate(model, objective_for(recipe), weights, Rows(job.eval_data))
        if recipe.evaluate.prompts:
            scores["answers"] = dict(zip(recipe.evaluate.prompts, answers(model, weights, tokenizer), strict=True))
        result[name] = scores
        del weights
    return result, ()


def _export(job: Job, model: Model) -> Done:
    assert job.train_data
    rows, objective = Rows(job.eval_data or job.train_data), objective_for(job.recipe)
    result = export(model, objective, lambda: _final_weights(job, model), rows, job.converted, job.run_dir)
    return result, ("model", "adapter") if job.recipe.model.lora else ("model",)


def _final_weights(job: Job, model: Model) -> Weights:
    assert job.train_data
    step = total_steps(job.recipe.train, len(Rows(job.train_data)))
    try:
        return read_item(store.join(job.run_dir, "checkpoints"), step, "weights", model.trained())
    except Unreadable as error:
        if jax.process_index() == 0:  # The train stage then looks again, and goes back to the last whole one.
            store.remove(runs.record_path(job.run_dir, "train"))
        raise Unreadable(f"{error}. The same command trains again from the checkpoint before it.") from error
