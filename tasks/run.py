"""One run as the flows see it: its inputs, the outcomes of its stages, and its result.json."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tasks.checks.pinning import Pinned
from tasks.convert import convert
from tasks.dispatch import stop_local_jobs
from tasks.prepare import prepare
from tasks.release.pruning import protected
from tasks.reporting import warnings
from tasks.stage import Outcome
from tpu_engine.data.preparation import Prepared
from tpu_engine.errors import BadInput
from tpu_engine.protocol import done
from tpu_engine.protocol.job import Job
from tpu_engine.recipe import Recipe
from tpu_engine.storage import runs, store

RESULT_KEYS = {"evaluate": "eval"}


@dataclass
class Run:
    train_job: Job
    directory: str  # Empty when only the source model is evaluated.
    data: Prepared
    held: contextlib.ExitStack
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    champion: str | None = None  # The run that the gate compares with; empty if there was none to compare with.

    @property
    def recipe(self) -> Recipe:
        return self.train_job.recipe

    def job(self, stage: str) -> Job:
        return self.train_job.model_copy(update={"stage": stage, "run_dir": self.directory})

    def protect(self, uri: str) -> None:
        """Keep `prune` from deleting something in the store, until the flow ends."""
        self.held.enter_context(protected(self.recipe.store, uri))

    def export_folder(self) -> str:
        """The folder that holds `model/`. A champion's new export stays staged until it has passed the gate."""
        return done.export_folder(self.job("export")) or self.directory

    def recall(self, stage: str, required: bool = True) -> None:
        """Take a stage's outcome from the store, for a flow that does not run that stage."""
        if (result := done.finished(self.job(stage))) is not None:
            self.outcomes[stage] = Outcome(result, cached=True)
        elif required:
            command = "run" if stage == "evaluate" else stage
            raise BadInput(f"the {stage} stage is not done in {self.directory}: run `podtune {command}` first")

    def result(self, status: str = "completed") -> dict[str, Any]:
        cached = {"prepare": self.data.cached} | {name: outcome.cached for name, outcome in self.outcomes.items()}
        paths: dict[str, str | None] = dict.fromkeys(["model_dir", "report"])
        if self.recipe.model.lora:
            paths["adapter_dir"] = None
        if "export" in self.outcomes:
            folder = self.export_folder()
            places = {"model_dir": f"{folder}/model", "adapter_dir": f"{folder}/adapter"}
            paths = {key: places.get(key, f"{self.directory}/report.html") for key in paths}
        return {
            "format": runs.FORMAT,
            "status": status,
            "run_dir": self.directory or None,
            **paths,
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


@contextlib.contextmanager
def open_run(pinned: Pinned) -> Iterator[Run]:
    """Convert and prepare, side by side; their content names the run. During the block, it is safe from `prune`."""
    with contextlib.ExitStack() as held:
        for model in (pinned.model, *pinned.others.values()):
            held.enter_context(protected(pinned.recipe.store, model.source))
            held.enter_context(protected(pinned.recipe.store, pinned.converted(model)))
        converting = convert.submit(pinned)
        try:
            data = prepare(pinned)
            converted = converting.result()
        except BaseException:
            stop_local_jobs()  # No signal reaches a submitted task.
            raise
        job = pinned.job(data)
        run = Run(job, job.run_dir, data, held, {"convert": converted})
        for uri in filter(None, [run.directory, data.train or data.eval]):
            run.protect(uri)
        yield run
