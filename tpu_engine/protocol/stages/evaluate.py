"""The evaluate stage scores a run's exported files, its base model and the champion."""

from collections.abc import Iterator
from typing import Any, Literal, Self

from typing_extensions import TypedDict  # Before Python 3.12, pydantic refuses the standard one.

from tpu_engine.protocol.job import RunJob
from tpu_engine.protocol.stages.export import ExportJob
from tpu_engine.storage import runs, store
from tpu_engine.storage.records import StageRecord

ModelScores = dict[str, Any]
"""These are one model's scores by name, beside `intervals`, `answers` and `shown_answers`.

The tuned model also has `versus` and, once it is judged, `judge`.
"""

Evaluation = dict[str, ModelScores]
"""The scores stand under `base`, `tuned` and `champion`."""


class ShownAnswer(TypedDict):
    """This is a model's answer to a held-out prompt. It holds the user's data, so it is never published."""

    prompt: str
    reference: str  # This is the row's own answer. It is empty if the row has no good one.
    answer: str
    is_cut: bool


def numbers(scores: ModelScores) -> dict[str, float]:
    """Return a model's scores, without its intervals and answers."""
    return {name: value for name, value in scores.items() if isinstance(value, float)}


def measured_names(scores: Evaluation) -> list[str]:
    """Name every score that some model has. Only the tuned one has win rates."""
    return list(dict.fromkeys(name for found in scores.values() for name in numbers(found)))


class EvaluateJob(RunJob[Evaluation]):
    """This job scores a run or a model alone. It is keyed by its settings, its rows and the exported files' digest."""

    stage: Literal["evaluate"] = "evaluate"
    champion: str = ""  # This is the champion's converted model, if that is to be scored too.

    @property
    def has_work(self) -> bool:
        return bool(self.eval_data or self.recipe.evaluate.prompts or self.recipe.evaluate.tasks)

    def prepared_folders(self) -> list[str]:
        return [self.eval_data] if self.eval_data else []

    def inputs(self) -> list[str]:
        return [*super().inputs(), *filter(None, [self.champion])]

    def key(self) -> Any:
        held_out = self.eval_data and self.eval_data.removeprefix(self.recipe.store)
        settings: list[Any] = [held_out, self.recipe.evaluate.scoring(), sorted(self.code.values())]
        if self.task_files:
            settings.append(self.task_files)
        if self.wheels:
            settings.append(self.wheels)
        return settings

    def finished_record(self) -> StageRecord | None:
        place = self.finished_place()
        return place[1] if place else None

    def finished_place(self) -> tuple[str, StageRecord] | None:
        """Find the record that still stands, with the folder that holds it and the answers."""
        exported = ExportJob.of(self).current_export()
        if exported is None:
            return None
        for folder in (exported.folder, self.run_dir):  # A staged export may have the very bytes of the installed one.
            for same_job in self._with_same_rows(folder):
                record = same_job.whole_record(folder, read=exported.digest)
                if record and self._has_scored_champion(record) and _has_whole_counts(folder):
                    return folder, record
        return None

    def _with_same_rows(self, folder: str) -> Iterator[Self]:
        """If the rows scored in `folder` are this job's, yield the job with each place where the run has had them.

        A record names the place of its rows. Other settings, or another release, prepare the same rows elsewhere, and
        another release may have had other rows in the same place.
        """
        if not self.eval_data:
            yield self
            return
        try:
            scored = runs.read_counts(folder).rows
            used = runs.read_lineage(self.run_dir).uses
            digest = store.read_json(store.join(self.eval_data, store.MANIFEST))["digest"]
        except (FileNotFoundError, store.DamagedFile):
            yield self
            return
        if scored in (digest, None):
            yield self
        for place in used:
            if scored == digest and place.startswith("prepared/"):
                yield self.model_copy(update={"eval_data": store.join(self.recipe.store, place, "eval")})

    def _has_scored_champion(self, record: StageRecord) -> bool:
        return not self.champion or record.result.get("champion", {}).get("id") == self.champion.rpartition("/")[2]


def _has_whole_counts(folder: str) -> bool:
    try:
        runs.read_counts(folder)
    except store.DamagedFile:
        return False
    return True
