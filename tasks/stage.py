"""All stages share this retry policy, and this relay of a job's events to Prefect and the terminal."""

import functools
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, ParamSpec, TypeVar

from prefect import Task, get_run_logger
from prefect.cache_policies import NO_CACHE
from prefect.states import Cancelled

from tasks.dispatch import Workers
from tasks.prefect_internals import TerminationSignal
from tasks.reporting.artifacts import ProgressBar
from tasks.reporting.warnings import warn
from tpu_engine.errors import PodtuneError
from tpu_engine.protocol.events import Event, LogEvent, OutputEvent, ProgressEvent, StepEvent
from tpu_engine.protocol.job import Job
from tpu_engine.storage.disk import naming_full_disk

P = ParamSpec("P")
R = TypeVar("R")

PROGRESS = logging.getLogger("podtune.progress")
"""This logger gets every `StepEvent` and `ProgressEvent` as a record's message, for a terminal to draw."""
PROGRESS.propagate = False
REPORT_EVERY_SECONDS = 10
RESUMES = "Finished work is kept, and running the recipe again carries on."


@dataclass(frozen=True)
class Outcome:
    """An outcome holds a stage's result, and says whether that was there already."""

    result: Any  # `tpu_engine/protocol/` describes each stage's result.
    cached: bool


def state(cached: bool) -> Literal["cached", "ran"]:
    return "cached" if cached else "ran"


class _Stage(Task[P, R]):
    """Prefect cancels with SIGTERM, which leaves this task Cancelled and not Crashed.

    The flow still gets the signal.
    """

    termination: TerminationSignal | None = None

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        result = super().__call__(*arguments, **options)
        if termination := self.termination:
            self.termination = None
            raise termination
        return result


def stage(*, retry_delays: Sequence[float] = ()) -> Callable[[Callable[P, R]], Task[P, R]]:
    """Make a function a task, which is retried after each of `retry_delays` seconds.

    Prefect's cache is off: it would not notice a deleted output, so the stages cache in the store.
    """

    def decorate(function: Callable[P, R]) -> Task[P, R]:
        @functools.wraps(function)
        def body(*arguments: P.args, **options: P.kwargs) -> Any:
            stores = (argument.recipe.store for argument in arguments if hasattr(argument, "recipe"))
            try:
                with naming_full_disk(next(stores, "")):
                    return function(*arguments, **options)
            except TerminationSignal as termination:
                made.termination = termination
                return Cancelled(message=" ".join(getattr(termination, "__notes__", [RESUMES])))

        made: _Stage[P, R] = _Stage(
            body,
            retries=len(retry_delays),
            retry_delay_seconds=list(retry_delays),
            retry_condition_fn=_is_transient,
            cache_policy=NO_CACHE,
            persist_result=False,
        )
        return made

    return decorate


def _is_transient(task: Any, task_run: Any, state: Any) -> bool:
    return not isinstance(state.result(raise_on_failure=False), PodtuneError)


def run_job(job: Job, workers: Workers) -> Outcome:
    """Run a job on the workers, which are not touched if it is done."""
    if (result := job.finished()) is not None:
        get_run_logger().info(f"{job.stage}: already done")
        return Outcome(result, cached=True)
    get_run_logger().info(f"{job.stage}: starting")
    return Outcome(workers.run(job, Relay()), cached=False)


@dataclass
class _LongWork:
    reported: float  # The work began at this time, or Prefect last heard of it.
    bar: ProgressBar
    is_shown: bool = False


class Relay:
    """A relay passes a job's events on. Prefect is told of progress every few seconds; metrics.jsonl has every step."""

    def __init__(self) -> None:
        self.logger = get_run_logger()
        self.reported = -float("inf")
        self.progress = ProgressBar("Training")
        self.work: dict[str, _LongWork] = {}

    def __call__(self, event: Event) -> None:
        match event:
            case LogEvent(level="warning"):
                warn(event.message, self.logger)
            case LogEvent():
                self.logger.info(event.message)
            case OutputEvent() if event.message:
                self.logger.info(f"[{event.host}] {event.message}")
            case StepEvent():
                PROGRESS.info(event)
                if event.step == event.steps or time.monotonic() - self.reported > REPORT_EVERY_SECONDS:
                    self._report(event)
            case ProgressEvent():
                PROGRESS.info(event)
                self._report_work(event)

    def _report_work(self, event: ProgressEvent) -> None:
        """Log the progress of long work. Work that is over within a few seconds is not mentioned."""
        now = time.monotonic()
        work = self.work.setdefault(event.work, _LongWork(now, ProgressBar(event.work.capitalize())))
        is_due = now - work.reported > REPORT_EVERY_SECONDS
        if event.done == event.total:
            del self.work[event.work]
            is_due = work.is_shown
        if is_due:
            work.reported = now
            work.is_shown = True
            self.logger.info(f"{event.work}: {event.done / event.total:.0%}", extra={"is_progress": True})
            work.bar.show(100 * event.done / event.total)

    def _report(self, event: StepEvent) -> None:
        self.reported = time.monotonic()
        line = f"step {event.step}/{event.steps}: {event.figures_in_words()}"
        self.logger.info(line, extra={"is_step": True})
        self.progress.show(100 * event.step / event.steps)
