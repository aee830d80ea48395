"""A `Run` holds what the flows know of one run: its inputs, the outcomes of its stages, and its result.json."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from prefect import get_run_logger

from tasks.checks.pinning import Pinned
from tasks.convert import convert, convert_on_hosts, left_to_hosts
from tasks.dispatch import Workers, charge_to_run, lease, stop_local_jobs
from tasks.dispatch.leases.usage import stored_cost
from tasks.generate import generate
from tasks.prepare import prepare
from tasks.release.against_base import gain_on_base
from tasks.release.pruning import protected
from tasks.release.run_result import ChosenSetting, RunResult, Status
from tasks.reporting import warnings
from tasks.reporting.outcome import change_of
from tasks.stage import Outcome, state
from tasks.synthetic.generation import Generation, generations_of, with_rows_so_far
from tpu_engine.data.audit.records import scores_training_data
from tpu_engine.data.packed.earlier_runs import keep_trained_rows
from tpu_engine.data.preparation import Prepared
from tpu_engine.errors import BadInput
from tpu_engine.methods.registry import main_score
from tpu_engine.protocol.job import RunJob
from tpu_engine.protocol.stages.convert import ConvertJob
from tpu_engine.protocol.stages.evaluate import EvaluateJob
from tpu_engine.protocol.stages.export import ExportJob
from tpu_engine.protocol.stages.train import TrainJob
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.defaults import Choice
from tpu_engine.storage import exports, runs, store


@dataclass
class Run:
    train_job: TrainJob
    data: Prepared
    held: contextlib.ExitStack  # These locks keep `prune` away.
    outcomes: dict[str, Outcome]  # The keys are the stages, in the order in which they ended.
    conversions: list[ConvertJob]  # These wait for the hosts.
    choices: list[Choice]  # These are the values of the keys that the recipe left to `auto`.
    champion: str | None = None  # The gate compares with this run. It is empty if there was no champion.
    champion_model: str = ""  # The evaluation scores this conversion of that run's model.
    generated: list[str] = field(default_factory=list)  # Its generated rows were made of these parts of the store.
    hosts: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # It holds the workers that made them.
    is_uploaded: bool = False  # If true, the export's weights are on the Hub, ready for the commit.

    @property
    def recipe(self) -> Recipe:
        return self.train_job.recipe

    @property
    def objection(self) -> str | None:
        """Return why the gate has rejected the run, if it has."""
        return self.outcomes["gate"].result["reason"] if "gate" in self.outcomes else None

    @property
    def is_judged(self) -> bool:
        return self.recipe.evaluate.is_judged

    @property
    def directory(self) -> str:
        """Return the run's folder, which is an empty string when only the source model is evaluated."""
        return self.train_job.run_dir

    @property
    def export_job(self) -> ExportJob:
        return ExportJob.of(self.train_job)

    @property
    def evaluate_job(self) -> EvaluateJob:
        return EvaluateJob.of(self.train_job, champion=self.champion_model)

    def in_folder(self, directory: str) -> "Run":
        """Return the same run with its files in another folder."""
        return replace(self, train_job=TrainJob.of(self.train_job, run_dir=directory))

    def describe(self) -> None:
        """Write the run's recipe.yaml and lineage.json, and the keys of the rows that it trains on."""
        runs.describe(self.directory, self.recipe, self.evaluate_job.inputs() + self.generated)
        if self.data.train:
            keep_trained_rows(self.data.train, self.directory)

    def protect(self, uri: str) -> None:
        """Keep `prune` from deleting something in the store, until the flow ends."""
        self.held.enter_context(protected(self.recipe.store, uri))

    def export_folder(self) -> str:
        """Return the folder that holds `model/`. A champion's new export stays staged until it has passed the gate."""
        exported = self.export_job.current_export()
        return exported.folder if exported else self.directory

    def recall(self, job: RunJob, required: bool = True) -> None:
        """Take a stage's outcome from the store, for a flow that does not run that stage."""
        if (result := job.finished()) is not None:
            self.outcomes[job.stage] = Outcome(result, cached=True)
        elif required:
            raise BadInput(f"the {job.stage} stage is not done in {self.directory}: run `podtune {job.stage}` first")

    def result(self, status: Status = "completed") -> RunResult:
        stages = {name: state(outcome.cached) for name, outcome in self.outcomes.items()}
        made = {"generate": stages["generate"]} if "generate" in stages else {}  # It comes before all the others.
        result = RunResult(
            format=runs.FORMAT,
            status=status,
            run_dir=self.directory or None,
            model_dir=self._exported("model"),
            report=store.join(self.directory, "report.html") if "export" in self.outcomes else None,
            stages={**made, "prepare": state(self.data.cached), **stages},
            data=self.data.audit,
            chosen=[ChosenSetting(key=key, value=value, reason=reason) for key, value, reason in self.choices],
            eval={},
            warnings=warnings.collected(),
        )
        if self.directory:
            result.update(stored_cost(self.directory, self.recipe.compute.price))  # type: ignore[typeddict-item]
        if "evaluate" in self.outcomes:
            result["main_score"] = main_score(self.recipe)
        if "evaluate" in self.outcomes and "export" in self.outcomes:
            scores = self.outcomes["evaluate"].result
            change = change_of(self.recipe, scores, scores_training_data(self.data.audit))
            result["summary"] = change.sentence
            result["change"] = change.word
        if exports.lora_folder(self.recipe.model) == exports.ADAPTER:
            result["adapter_dir"] = self._exported("adapter")
        for name, outcome in self.outcomes.items():
            result["eval" if name == "evaluate" else name] = outcome.result  # type: ignore[literal-required]
        if "export" in result:
            result["gain"] = gain_on_base(self.recipe, result["eval"], result["export"])
        return result

    def save_result(self, status: Status = "completed") -> RunResult:
        result = self.result(status)
        store.write_json(store.join(self.directory, "result.json"), result)
        return result

    def _exported(self, name: str) -> str | None:
        return store.join(self.export_folder(), name) if "export" in self.outcomes else None


@contextlib.contextmanager
def open_run(pinned: Pinned, takes_drafts: bool = False) -> Iterator[Run]:
    """Yield the run that a recipe names. Work that reads no training rows can do with a draft of generated ones."""
    if pinned.has_drafts and not takes_drafts:
        raise BadInput("the generate stage is not done, so no run has this recipe's rows: run `podtune train` first")
    with _open(pinned, generations_of(pinned)) as run:
        yield run


@contextlib.contextmanager
def begin_run(pinned: Pinned, check: Callable[[Run, Pinned], None]) -> Iterator[Run]:
    """Generate any rows that are still to be made, and yield the run once it has passed `check`.

    The rows name the run. So before they are paid for, a run of their draft has to pass too.
    """
    generations = generations_of(pinned)
    with contextlib.ExitStack() as held:
        hosts = held.enter_context(contextlib.ExitStack())
        outcomes = {}
        if pinned.has_drafts:
            draft = prepare(pinned)
            check(Run(pinned.job(draft), draft, held, {}, [], []), pinned)
        if generations:
            for uri in _inputs_of(generations):
                held.enter_context(protected(pinned.recipe.store, uri))
            outcomes["generate"] = generate(generations, hosts)
            pinned = with_rows_so_far(pinned)
        run = held.enter_context(_open(pinned, generations))
        run.outcomes = outcomes | run.outcomes
        run.hosts = hosts
        for generation in generations:
            charge_to_run(generation.folder, run.directory)
        check(run, pinned)
        yield run


def _inputs_of(generations: list[Generation]) -> list[str]:
    return [uri for generation in generations for uri in generation.inputs()]


@contextlib.contextmanager
def _open(pinned: Pinned, generations: list[Generation]) -> Iterator[Run]:
    """Convert and prepare side by side, and yield the run that they name. During the block it is safe from `prune`."""
    with contextlib.ExitStack() as held:
        for model in pinned.models():
            held.enter_context(protected(pinned.recipe.store, model.source))
            held.enter_context(protected(pinned.recipe.store, pinned.converted(model)))
        converting = convert.submit(pinned, with_hosts=True)
        try:
            data = prepare(pinned)
            converted = converting.result()
        except BaseException:
            stop_local_jobs()  # No signal reaches a submitted task.
            raise
        choices = pinned.choices(data.audit)
        job = pinned.job(data, choices)
        run = Run(job, data, held, {"convert": converted}, left_to_hosts(pinned), choices if data.train else [])
        run.generated = _inputs_of(generations)
        if run.directory:
            get_run_logger().info(f"The run's folder is {run.directory}")
        for choice in run.choices:
            get_run_logger().info(f"Chose {choice.key}: {choice.shown}. {choice.reason}")
        for uri in filter(None, [run.directory, data.train or data.eval]):
            run.protect(uri)
        yield run


@contextlib.contextmanager
def lease_for(run: Run, *jobs: RunJob) -> Iterator[Workers]:
    """Lease the run's workers.

    If one of these jobs is still to be done, they first convert the models that it needs.
    """
    with run.hosts, lease(run.recipe, run.directory, jobs) as workers:
        is_needed = run.conversions and any(job.has_work and job.finished() is None for job in jobs)
        if is_needed and convert_on_hosts(run.conversions, workers):
            run.outcomes["convert"] = replace(run.outcomes["convert"], cached=False)
        yield workers
