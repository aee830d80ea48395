"""This handler writes a run's export, and compares it with the trained weights."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax

from tpu_engine.data.rows import Rows
from tpu_engine.errors import PodtuneError
from tpu_engine.evaluation.held_out import measure
from tpu_engine.hardware.sharding import on_first_process, platform
from tpu_engine.methods.export_check import export_source
from tpu_engine.methods.objective import BatchSource
from tpu_engine.models.setup import Weights
from tpu_engine.protocol.stages.export import ExportJob, ExportResult
from tpu_engine.storage import exports, records, store
from tpu_engine.storage.export_journal import ExportJournal
from tpu_engine.training.checkpoints import DamagedCheckpoint, read_item
from tpu_engine.weights.export.write import ExampleLosses, export, in_float32
from tpu_engine.weights.sharded_model import ShardedModel
from tpu_engine.worker.handlers.run_stages import open_run_model, record_done

ROWS_COMPARED = 16  # An export is compared with the trainer on at least this many rows.


def run(job: ExportJob, devices: Sequence[Any]) -> ExportResult:
    if (result := job.finished()) is not None:
        return result
    model = open_run_model(job, devices).unquantized()
    assert job.train_data
    trained = records.load_record(job.run_dir, "train")
    if trained is None:
        raise PodtuneError(f"{job.run_dir} has no finished training")
    on_first_process(lambda: exports.clear_staging(job.run_dir))
    folder = exports.folder_to_write(job.run_dir)
    source = export_source(job, model, Rows(job.eval_data or job.train_data))
    source.model = in_float32(model)  # A reference has scored the rows by now, in the type that training uses.
    read_trained = partial(_final_weights, job, model, trained.result["final_step"])
    result = export(source.model, read_trained, partial(_example_losses, source), job.converted, folder)
    if jax.process_index() == 0:
        _record_export(job, folder, result, trained.result.get("digest"))
    return result


def _record_export(job: ExportJob, folder: str, result: ExportResult, read: str | None) -> None:
    """Give the result its digest, and replace the folder's journal with the stage's record."""
    journal = ExportJournal(folder)
    lora_folder = exports.lora_folder(job.recipe.model)
    outputs = records.list_outputs(folder, ["model", lora_folder] if lora_folder else ["model"])
    digests, sha256 = journal.hashes([f"{name}/{file}" for name, files in outputs.items() for file in files])
    result["digest"] = store.digest(digests)
    record_done(job, folder, result, read=read, outputs=outputs, digests={store.kind(folder): digests}, sha256=sha256)
    journal.discard()


def _example_losses(source: BatchSource, weights: Weights) -> ExampleLosses:
    # A CPU has only one precision, and left unnamed it lets the evaluation use this same program.
    precision = None if platform(source.model.setup.mesh) == "cpu" else "highest"
    with jax.default_matmul_precision(precision):
        total, weight = measure(source, weights, max(ROWS_COMPARED, source.model.recipe.train.rows))["loss"]
    return ExampleLosses(total, weight)


def _final_weights(job: ExportJob, model: ShardedModel, step: int) -> Weights:
    try:
        return read_item(store.join(job.run_dir, "checkpoints"), step, "weights", model.trained())
    except DamagedCheckpoint as error:
        if jax.process_index() == 0:  # The train stage then looks again, and goes back to the last whole one.
            store.remove(records.record_path(job.run_dir, "train"))
        raise PodtuneError(f"{error}. Running the recipe again trains from the last whole checkpoint.") from error
