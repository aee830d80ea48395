"""What a host does for each kind of job. A job that is already done returns its result."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import jax

from tpu_engine.data.rows import Rows
from tpu_engine.errors import PodtuneError
from tpu_engine.evaluation.scorecard import evaluate
from tpu_engine.hardware.sharding import any_process, on_first_process
from tpu_engine.methods import objective_for
from tpu_engine.models.setup import Weights
from tpu_engine.planning.search import plan
from tpu_engine.protocol import done
from tpu_engine.protocol.job import Job
from tpu_engine.storage import exports, records, store
from tpu_engine.training.checkpoints import DamagedCheckpoint, read_item
from tpu_engine.training.loop import fit
from tpu_engine.weights.conversion import convert
from tpu_engine.weights.exporting import export
from tpu_engine.weights.model_source import pin_source
from tpu_engine.weights.sharded_model import ShardedModel


def run(job: Job, devices: Sequence[Any] | None = None) -> dict[str, Any]:
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax warns of its own inner workings.
    if job.stage == "devices":
        return {"devices": jax.device_count()}
    if job.stage == "convert":
        return {"dtype": convert(pin_source(job.recipe.model), job.converted)["dtype"]}
    if job.stage == "plan":
        return plan(job).model_dump(mode="json")
    if (result := done.finished(job)) is not None:
        return result
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        # Preempted hosts lose their disks, so a remote store keeps their programs.
        local, remote = store.cache_dir("compiled"), store.join(job.recipe.store, "compiled")
        jax.config.update("jax_compilation_cache_dir", str(local) if store.is_local(remote) else remote)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    model = ShardedModel.open(job.recipe, job.converted, devices or jax.devices(), training=job.stage == "train")
    return {"train": _train, "export": _export, "evaluate": _evaluate}[job.stage](job, model)


def _train(job: Job, model: ShardedModel) -> dict[str, Any]:
    result = fit(job, model, objective_for(job.recipe))
    any_process(False)
    outputs = records.list_outputs(job.run_dir, [f"checkpoints/{result['final_step']}"])
    _record(job, job.run_dir, result, outputs=outputs)
    return result


def _export(job: Job, model: ShardedModel) -> dict[str, Any]:
    assert job.train_data
    trained = records.load_record(job.run_dir, "train")
    if trained is None:
        raise PodtuneError(f"{job.run_dir} has no finished training")
    on_first_process(lambda: _make_room(job.run_dir))
    folder = exports.folder_to_write(job.run_dir)
    feed = objective_for(job.recipe).export_feed(job, model, Rows(job.eval_data or job.train_data))
    result = export(feed, lambda: _final_weights(job, model, trained.result["final_step"]), job.converted, folder)
    outputs = records.list_outputs(folder, ["model", "adapter"] if job.recipe.model.lora else ["model"])
    if jax.process_index() == 0:
        digests = records.digest_outputs(folder, outputs)
        result["digest"] = store.digest(digests)
        read = trained.result.get("digest")
        _record(job, folder, result, read=read, outputs=outputs, digests={store.kind(folder): digests})
    return result


def _make_room(run_dir: str) -> None:
    """Empty the staging folder. If an installation was cut short, it holds the only whole model: finish that first."""
    if not exports.has_export(run_dir):
        exports.install(run_dir)
    exports.discard_staged(run_dir)


def _evaluate(job: Job, model: ShardedModel) -> dict[str, Any]:
    if not job.run_dir:
        return evaluate(job, model, None)
    folder = done.export_folder(job)
    exported = folder and records.load_record(folder, "export")
    if not (folder and exported):
        raise PodtuneError(f"{job.run_dir} has no whole export to evaluate. The same command exports it again.")
    result = evaluate(job, model, folder)
    any_process(False)
    _record(job, folder, result, read=exported.result.get("digest"))
    return result


def _record(job: Job, folder: str, result: dict[str, Any], **details: Any) -> None:
    if jax.process_index() == 0:
        inputs = store.digest(done.stage_settings(job, job.stage))
        records.save_record(folder, job.stage, records.StageRecord(inputs=inputs, result=result, **details))


def _final_weights(job: Job, model: ShardedModel, step: int) -> Weights:
    try:
        return read_item(store.join(job.run_dir, "checkpoints"), step, "weights", model.trained())
    except DamagedCheckpoint as error:
        if jax.process_index() == 0:  # The train stage then looks again, and goes back to the last whole one.
            store.remove(records.record_path(job.run_dir, "train"))
        raise PodtuneError(f"{error}. The same command trains again from the last whole checkpoint.") from error
