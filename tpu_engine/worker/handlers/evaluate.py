"""This handler scores a model. It reads a run's model back from its exported files."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tpu_engine.errors import BadInput, PodtuneError
from tpu_engine.evaluation.scorecard import evaluate
from tpu_engine.hardware.sharding import any_process
from tpu_engine.methods.placement import open_model, place_model
from tpu_engine.protocol.events import LogEvent, emit
from tpu_engine.protocol.stages.evaluate import EvaluateJob, Evaluation
from tpu_engine.protocol.stages.export import ExportJob
from tpu_engine.weights.sharded_model import ShardedModel, config_of, manifest, with_dtype
from tpu_engine.worker.handlers.run_stages import begin_with_model, fitted, open_run_model, record_done


def run(job: EvaluateJob, devices: Sequence[Any]) -> Evaluation:
    if (result := job.finished()) is not None:
        return result
    if not job.run_dir:
        return evaluate(job, open_run_model(job, devices).unquantized(), None)
    exported = ExportJob.of(job).current_export()
    if exported is None:
        raise PodtuneError(f"{job.run_dir} has no whole export to evaluate. Running the recipe again exports it.")
    model = _model_that_sees(exported.record.result["dtype"], job, devices)
    result = evaluate(job, model.unquantized(), exported.folder)
    any_process(False)
    record_done(job, exported.folder, result, read=exported.digest)
    return result


def _model_that_sees(export_dtype: str, job: EvaluateJob, devices: Sequence[Any]) -> ShardedModel:
    """Open the model in float32 if the export or the champion is, since 16 bits would round away what they learned.

    All the models are then scored so, and their scores differ by nothing but their weights.
    """
    begin_with_model(job.recipe, job.converted)
    model = open_model(job.recipe, job.converted, devices, job.has_images)
    champion_dtype = manifest(job.champion)["dtype"] if job.champion else None
    if model.setup.dtype == "float32" or "float32" not in (export_dtype, champion_dtype):
        return fitted(job, model)
    if model.unquantized().has_room_for_float32():
        with contextlib.suppress(BadInput):  # Its programs do not fit.
            return _in_float32(job, model)
    kept = "The tuned model is its base with the adapter" if job.recipe.model.lora else "The tuned model is rounded"
    rounded = ", and the champion is rounded" if champion_dtype == "float32" else ""
    message = f"The devices have no room for float32, so scores are computed in {model.setup.dtype}. {kept}{rounded}."
    is_exact = job.recipe.model.lora and not rounded
    emit(LogEvent(level="info" if is_exact else "warning", message=message))
    return fitted(job, model)


def _in_float32(job: EvaluateJob, model: ShardedModel) -> ShardedModel:
    recipe = with_dtype(job.recipe, "float32")
    if model.setup.attention == "cudnn":  # It has no float32, and a teacher must take the same rows.
        recipe = recipe.model_copy(update={"model": recipe.model.model_copy(update={"attention": "blockwise"})})
    exact = place_model(model.setup.mesh, recipe, config_of(job.converted, job.has_images))
    with exact.setup.exact_products():
        return fitted(job.model_copy(update={"recipe": recipe}), replace(exact, resident_dtype=model.setup.dtype))
