"""The train stage trains to the last step, from the newest checkpoint if there is one."""

from typing import ClassVar, Literal, NotRequired, TypedDict

from tpu_engine.protocol.job import RunJob
from tpu_engine.protocol.stages.export import ExportJob
from tpu_engine.storage import records
from tpu_engine.storage.records import StageRecord


class TrainResult(TypedDict):
    steps: int
    resumed_from: int | None
    reference_seconds: float
    final_step: int  # This step's weights are exported.
    digest: NotRequired[str]  # It names those weights. Release 0.1.0 has none.


class TrainJob(RunJob[TrainResult]):
    """This job trains a run. The run's fingerprint is all the key that it needs."""

    takes_steps: ClassVar[bool] = True

    stage: Literal["train"] = "train"
    time_spent: float = 0.0  # Earlier tries of this job have used this much of train.time_limit.

    def prepared_folders(self) -> list[str]:
        return [folder for folder in (self.train_data, self.eval_data) if folder]

    def finished_record(self) -> StageRecord | None:
        record = records.load_record(self.run_dir, self.stage)
        if record is None:
            return None
        is_whole = records.damage(self.run_dir, record) is None
        # Only the export reads the checkpoints, so deleting those of an exported run is no reason to train again.
        return record if is_whole or ExportJob.of(self).current_export() else None
