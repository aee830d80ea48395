"""This package runs jobs on a recipe's target. `lease` gives a flow the workers, which `run` them."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Protocol

from tasks.dispatch.launch.children import run_here, stop_local_jobs
from tasks.dispatch.leases.lease import Lease, Loan, check_target
from tasks.dispatch.leases.usage import move_spans
from tasks.dispatch.targets import TARGETS
from tasks.reporting.cost import Cost
from tpu_engine.protocol.events import OnEvent, StageResult
from tpu_engine.protocol.job import Job
from tpu_engine.recipe import Recipe

__all__ = [
    "Workers",
    "charge_to_run",
    "check_target",
    "has_remote_hosts",
    "lease",
    "lending",
    "run_here",
    "sharing_workers",
    "stop_local_jobs",
]

_lender: ContextVar[Lease | None] = ContextVar("lender", default=None)


class Workers(Protocol):
    """A run's workers are the hosts that do its jobs, one job after another."""

    def run(self, job: Job, on_event: OnEvent) -> StageResult:
        """Run the job on every host and return its result. A `PodtuneError` is never worth a retry."""

    def cost(self) -> Cost:
        """Return what these workers have cost. It is for work that has no run's folder to be counted in."""


def has_remote_hosts(recipe: Recipe) -> bool:
    return TARGETS[recipe.compute.target].is_remote


@contextlib.contextmanager
def lease(recipe: Recipe, run_dir: str, expected_jobs: Sequence[Job] = ()) -> Iterator[Workers]:
    """Hold a run's workers for the block. Nothing is requested before the first job, and nothing is left after it.

    Hosts that are created for the first job get room for the data of `expected_jobs` too.
    """
    lender = _lender.get()
    workers = Loan(lender, recipe, run_dir) if lender and run_dir else Lease(recipe, run_dir)
    holder = workers.lender if isinstance(workers, Loan) else workers
    holder.target.expected_jobs.extend(expected_jobs)
    try:
        yield workers
    finally:
        workers.release()


@contextlib.contextmanager
def lending(recipe: Recipe, folder: str) -> Iterator[Lease]:
    """Hold one set of workers, named after `folder`, for all the runs that take a lease during the block."""
    lender = Lease(recipe, folder)
    token = _lender.set(lender)
    try:
        yield lender
    finally:
        _lender.reset(token)
        lender.release()


@contextlib.contextmanager
def sharing_workers(recipe: Recipe, charged_to: str) -> Iterator[None]:
    """Have the leases of the block share their workers, as those in a sweep do already.

    The time between those leases counts for the folder `charged_to`.
    """
    if _lender.get():
        yield
        return
    with lending(recipe, "") as lender:
        lender.target.meter.charge([charged_to])
        yield


def charge_to_run(folder: str, run_dir: str) -> None:
    """Count for a run what was leased to generate the data in `folder`, unless an earlier run has paid for that."""
    lender = _lender.get()
    if lender and folder in lender.target.meter.folders:
        lender.target.meter.charge([run_dir])
    move_spans(folder, run_dir)
