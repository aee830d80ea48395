"""What a host does for each kind of job. A job that is already done returns its result."""

import logging
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax

from tpu_engine.data.rows import Rows
from tpu_engine.errors import PodtuneError
from tpu_engine.evaluation.held_out import measure
from tpu_engine.evaluation.scorecard import evaluate
from tpu_engine.hardware.sharding import any_process, on_first_process
from tpu_engine.methods.batch_source import BatchSource
from tpu_engine.methods.method import objective_for
from tpu_engine.methods.placement import open_model
from tpu_engine.models.setup import Weights
from tpu_engine.planning.search import plan
from tpu_engine.protocol import done
from tpu_engine.protocol.events import StageResult
from tpu_engine.protocol.job import Job
from tpu_engine.protocol.results import Evaluation, ExportResult, TrainResult
from tpu_engine.storage import exports, records, store
from tpu_engine.training.checkpoints import DamagedCheckpoint, read_item
from tpu_engine.training.loop import fit
from tpu_engine.weights import exporting
from tpu_engine.weights.conversion import convert
from tpu_engine.weights.model_source import pin_source
from tpu_engine.weights.sharded_model import ShardedModel

ROWS_COMPARED = 16  # The fewest on which an export is compared with the trainer.


def run(job: Job, devices: Sequence[Any] | None = None) -> StageResult:
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax warns of its own inner workings.
    if job.stage == "devices":
        return {"devices": jax.device_count()}
    if job.stage == "convert":
        return {"dtype": convert(pin_source(job.recipe.model), job.converted)["dtype"]}
    if job.stage == "plan":
        return plan(job).model_dump(mode="json")
    if (result := done.finished(job)) is not None:
        return result
    _keep_compiled_programs(job.recipe.store)
    model = open_model(job.recipe, job.converted, devices or jax.devices(), training=job.stage == "train")
    if job.stage == "train":
        return dict(_train(job, model))
    if job.stage == "export":
        return dict(_export(job, model))
    return _evaluate(job, model)


def _keep_compiled_programs(root: str) -> None:
    """Preempted hosts lose their disks, so a remote store keeps their programs."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = str(store.cache_dir("compiled")) if store.is_local(root) else store.join(root, "compiled")
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _train(job: Job, model: ShardedModel) -> TrainResult:
    result = fit(job, model, objective_for(job.recipe))
    any_process(False)
    outputs = records.list_outputs(job.run_dir, [f"checkpoints/{result['final_step']}"])
    _record(job, job.run_dir, result, outputs=outputs)
    return result


def _export(job: Job, model: ShardedModel) -> ExportResult:
    assert job.train_data
    trained = records.load_record(job.run_dir, "train")
    if trained is None:
        raise PodtuneError(f"{job.run_dir} has no finished training")
    on_first_process(lambda: exports.clear_staging(job.run_dir))
    folder = exports.folder_to_write(job.run_dir)
    source = objective_for(job.recipe).export_source(job, model, Rows(job.eval_data or job.train_data))
    source.model = exporting.in_float32(model)
    read_trained = partial(_final_weights, job, model, trained.result["final_step"])
    result = exporting.export(source.model, read_trained, partial(_example_losses, source), job.converted, folder)
    if jax.process_index() == 0:
        outputs = records.list_outputs(folder, ["model", "adapter"] if job.recipe.model.lora else ["model"])
        digests = records.digest_outputs(folder, outputs)
        result["digest"] = store.digest(digests)
        read = trained.result.get("digest")
        _record(job, folder, result, read=read, outputs=outputs, digests={store.kind(folder): digests})
    return result


def _example_losses(source: BatchSource, weights: Weights) -> exporting.ExampleLosses:
    with jax.default_matmul_precision("highest"):
        total, weight = measure(source, weights, max(ROWS_COMPARED, source.model.recipe.train.batch_size))["loss"]
    return exporting.ExampleLosses(total, weight)


def _final_weights(job: Job, model: ShardedModel, step: int) -> Weights:
    try:
        return read_item(store.join(job.run_dir, "checkpoints"), step, "weights", model.trained())
    except DamagedCheckpoint as error:
        if jax.process_index() == 0:  # The train stage then looks again, and goes back to the last whole one.
            store.remove(records.record_path(job.run_dir, "train"))
        raise PodtuneError(f"{error}. The same command trains again from the last whole checkpoint.") from error


def _evaluate(job: Job, model: ShardedModel) -> Evaluation:
    if not job.run_dir:
        return evaluate(job, model, None)
    exported = done.current_export(job)
    if exported is None:
        raise PodtuneError(f"{job.run_dir} has no whole export to evaluate. The same command exports it again.")
    result = evaluate(job, model, exported.folder)
    any_process(False)
    _record(job, exported.folder, result, read=exported.digest)
    return result


def _record(job: Job, folder: str, result: Mapping[str, object], **details: Any) -> None:
    """Note that the job's stage is done."""
    if jax.process_index() == 0:
        inputs = store.digest(done.stage_settings(job, job.stage))
        records.save_record(folder, job.stage, records.StageRecord(inputs=inputs, result=dict(result), **details))
