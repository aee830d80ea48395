"""This handler scores a model. It reads a run's model back from its exported files."""

from collections.abc import Sequence
from typing import Any

from tpu_engine.errors import PodtuneError
from tpu_engine.evaluation.scorecard import evaluate
from tpu_engine.hardware.sharding import any_process
from tpu_engine.protocol.stages.evaluate import EvaluateJob, Evaluation
from tpu_engine.protocol.stages.export import ExportJob
from tpu_engine.worker.handlers.run_stages import open_run_model, record_done


def run(job: EvaluateJob, devices: Sequence[Any]) -> Evaluation:
    if (result := job.finished()) is not None:
        return result
    model = open_run_model(job, devices).unquantized()
    if not job.run_dir:
        return evaluate(job, model, None)
    exported = ExportJob.of(job).current_export()
    if exported is None:
        raise PodtuneError(f"{job.run_dir} has no whole export to evaluate. Running the recipe again exports it.")
    result = evaluate(job, model, exported.folder)
    any_process(False)
    record_done(job, exported.folder, result, read=exported.digest)
    return result
