"""The export stage writes the trained weights as a Hugging Face model, reads that back and compares the two."""

from typing import Any, ClassVar, Literal, NamedTuple, NotRequired, TypedDict

from tpu_engine.protocol.job import RunJob
from tpu_engine.recipe.frozen_defaults import stated_settings
from tpu_engine.storage import exports, records
from tpu_engine.storage.records import StageRecord


class ExportResult(TypedDict):
    dtype: str
    start_loss: NotRequired[float]
    trainer_loss: float
    reloaded_loss: float
    kept: NotRequired[float]  # The export keeps this share of what training changed.
    note: NotRequired[str]
    digest: NotRequired[str]  # It names the files. Release 0.1.0 has none.


class CurrentExport(NamedTuple):
    folder: str  # `model/` lies here: in the run's folder, or in its staging folder.
    record: StageRecord

    @property
    def digest(self) -> str | None:
        return self.record.result.get("digest")


class ExportJob(RunJob[ExportResult]):
    """This job exports a run. It is keyed by its settings and by the digest of the trained weights."""

    grades_answers: ClassVar[bool] = False

    stage: Literal["export"] = "export"

    def prepared_folders(self) -> list[str]:
        checked_on = self.eval_data or self.train_data
        return [checked_on] if checked_on else []

    def key(self) -> Any:
        settings = [stated_settings(self.recipe.export), self.recipe.data.chat_template]
        if self.recipe.data.chat_options:
            settings.append(self.recipe.data.chat_options)
        return settings

    def finished_record(self) -> StageRecord | None:
        exported = self.current_export()
        return exported.record if exported else None

    def current_export(self) -> CurrentExport | None:
        """Find the export that is whole, and is of the run's present weights under this job's settings."""
        trained = records.load_record(self.run_dir, "train")
        if trained is None:
            return None
        for folder in (self.run_dir, exports.staging_folder(self.run_dir)):
            record = self.whole_record(folder, read=trained.result.get("digest"))
            if record and not self._has_lost_its_gain(record):
                return CurrentExport(folder, record)
        return None

    def _has_lost_its_gain(self, exported: StageRecord) -> bool:
        """Tell whether an earlier release's `auto` rounded the export to 16 bits, because float32 did not fit."""
        is_rounded = "note" in exported.result and exported.result["dtype"] != "float32"
        return self.recipe.export.dtype == "auto" and is_rounded
