"""Which of a run's stages are done. A stage is keyed by its settings, and by what the stage before it made."""

from typing import Any, NamedTuple

from tpu_engine.protocol.events import StageResult
from tpu_engine.protocol.job import Job
from tpu_engine.storage import exports, records, runs, store
from tpu_engine.storage.records import StageRecord


class CurrentExport(NamedTuple):
    folder: str  # The one that holds `model/`: the run's, or its staging folder.
    record: StageRecord

    @property
    def digest(self) -> str | None:
        return self.record.result.get("digest")


def finished(job: Job) -> StageResult | None:
    """The result of a run's train, export or evaluate job, if it need not run again."""
    if not job.run_dir:
        return None
    find = {"train": _finished_training, "export": _finished_export, "evaluate": _finished_evaluation}[job.stage]
    record = find(job)
    return record.result if record else None


def stage_settings(job: Job, stage: str) -> Any:
    """The settings that a stage follows, beyond the run's fingerprint.

    Stored records hold a digest of this. So what a release did not list is added only where a recipe uses it.
    """
    recipe = job.recipe
    settings: list[Any]
    if stage == "export":
        settings = [recipe.export.model_dump(exclude_defaults=True), recipe.data.chat_template]
        if recipe.data.chat_options:
            settings.append(recipe.data.chat_options)
        return settings
    if stage == "evaluate":
        held_out = job.eval_data and job.eval_data.removeprefix(recipe.store)
        settings = [held_out, recipe.evaluate.scoring(), sorted(job.code.values())]
        if job.task_files:
            settings.append(job.task_files)
        return settings
    return None


def current_export(job: Job) -> CurrentExport | None:
    """The export that is whole, and is of the run's present weights under the job's settings."""
    trained = records.load_record(job.run_dir, "train")
    if trained is None:
        return None
    for folder in (job.run_dir, exports.staging_folder(job.run_dir)):
        if record := _matching(job, "export", folder, trained.result.get("digest")):
            return CurrentExport(folder, record)
    return None


def _matching(job: Job, stage: str, folder: str, read: str | None) -> StageRecord | None:
    record = records.load_record(folder, stage)
    if record is None or record.inputs != store.digest(stage_settings(job, stage)) or record.read != read:
        return None
    return None if records.damage(folder, record) else record


def _finished_training(job: Job) -> StageRecord | None:
    record = records.load_record(job.run_dir, "train")
    if record is None:
        return None
    # Only the export reads the checkpoints, so deleting those of an exported run is no reason to train again.
    return record if records.damage(job.run_dir, record) is None or current_export(job) else None


def _finished_export(job: Job) -> StageRecord | None:
    exported = current_export(job)
    return exported.record if exported else None


def _finished_evaluation(job: Job) -> StageRecord | None:
    exported = current_export(job)
    if exported is None:
        return None
    for folder in (exported.folder, job.run_dir):  # A staged export may have the very bytes of the installed one.
        record = _matching(job, "evaluate", folder, exported.digest)
        if record and _has_scored_champion(job, record) and _has_whole_counts(folder):
            return record
    return None


def _has_scored_champion(job: Job, record: StageRecord) -> bool:
    return not job.champion or record.result.get("champion", {}).get("id") == job.champion.rpartition("/")[2]


def _has_whole_counts(folder: str) -> bool:
    try:
        runs.read_counts(folder)
    except store.DamagedFile:
        return False
    return True
