"""This handler trains a run to its last step."""

from collections.abc import Sequence
from typing import Any

from tpu_engine.hardware.sharding import any_process
from tpu_engine.methods.objective import objective_for
from tpu_engine.protocol.stages.train import TrainJob, TrainResult
from tpu_engine.storage import records
from tpu_engine.training.loop import fit
from tpu_engine.worker.handlers.run_stages import open_run_model, record_done


def run(job: TrainJob, devices: Sequence[Any]) -> TrainResult:
    if (result := job.finished()) is not None:
        return result
    result = fit(job, open_run_model(job, devices), objective_for(job.recipe))
    any_process(False)
    outputs = records.list_outputs(job.run_dir, [f"checkpoints/{result['final_step']}"])
    record_done(job, job.run_dir, result, outputs=outputs)
    return result
