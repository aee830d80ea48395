"""One run as the flows see it: its inputs, the outcomes of its stages, and its result.json."""

from dataclasses import dataclass, field
from typing import Any

from tasks import warnings
from tasks.convert import convert
from tasks.dispatch import stop_local_jobs
from tasks.prepare import prepare
from tasks.stage import Outcome
from tpu_engine import runs, store
from tpu_engine.data.prepare import Prepared
from tpu_engine.errors import BadInput
from tpu_engine.job import Job
from tpu_engine.pinning import Pinned
from tpu_engine.recipe import Recipe

RESULT_KEYS = {"evaluate": "eval"}


@dataclass
class Run:
    train_job: Job
    directory: str  # Empty when only the source model is evaluated.
    data: Prepared
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    opponent: str | None = None  # The champion that the gate compares with; empty if there was none to compare with.

    @property
    def recipe(self) -> Recipe:
        return self.train_job.recipe

    def job(self, stage: str) -> Job:
        return self.train_job.model_copy(update={"stage": stage, "run_dir": self.directory})

    def recall(self, stage: str, required: bool = True) -> None:
        """Take a stage's outcome from the store, for a flow that does not run that stage."""
        if (result := runs.finished(self.job(stage))) is not None:
            self.outcomes[stage] = Outcome(result, cached=True)
        elif required:
            command = "run" if stage == "evaluate" else stage
            raise BadInput(f"the {stage} stage is not done in {self.directory}: run `podtune {command}` first")

    def result(self, status: str = "completed") -> dict[str, Any]:
        cached = {"prepare": self.data.cached} | {name: outcome.cached for name, outcome in self.outcomes.items()}
        exports = {"model_dir": "model", "report": "report.html"} | (
            {"adapter_dir": "adapter"} if self.recipe.model.lora else {}
        )
        return {
            "format": runs.FORMAT,
            "status": status,
            "run_dir": self.directory or None,
            **{key: store.join(self.directory, name) if "export" in cached else None for key, name in exports.items()},
            "stages": {name: state(was) for name, was in cached.items()},
            "data": self.data.audit,
            "eval": {},
            "warnings": warnings.collected(),
            **{RESULT_KEYS.get(name, name): outcome.result for name, outcome in self.outcomes.items()},
        }

    def save_result(self, status: str = "completed") -> dict[str, Any]:
        store.write_json(store.join(self.directory, "result.json"), result := self.result(status))
        return result


def state(cached: bool) -> str:
    return "cached" if cached else "ran"


def open_run(pinned: Pinned) -> Run:
    """Converts and prepares, side by side; their content names the run."""
    converting = convert.submit(pinned)
    try:
        data = prepare(pinned)
        converted = converting.result()
    except BaseException:
        stop_local_jobs()  # No signal reaches a submitted task.
        raise
    job = pinned.job(data)
    return Run(job, job.run_dir, data, {"convert": converted})
