"""The convert stage writes a model's weights as Orbax arrays, once for each content.

Remote hosts do that if they can read the model, and otherwise this machine does.
"""

import contextlib
from dataclasses import replace

from prefect import get_run_logger

from tasks.checks.pinning import Pinned
from tasks.dispatch import Workers, has_remote_hosts, run_here
from tasks.dispatch.leases import locks
from tasks.reporting.artifacts import show_markdown
from tasks.reporting.markdown import table
from tasks.stage import Outcome, Relay, stage
from tpu_engine.models.spec.config import read_config
from tpu_engine.protocol.stages.convert import ConvertJob
from tpu_engine.storage.model_files import PinnedModel
from tpu_engine.weights.convert.hf_checkpoint import open_checkpoint


@stage(retry_delays=(2, 10, 30))
def convert(pinned: Pinned, with_hosts: bool = False) -> Outcome:
    """Convert the recipe's models on this machine. `with_hosts` only checks those that the hosts will convert."""
    cached = True
    for model, job in zip(pinned.models(), pinned.conversions(), strict=True):
        if job.finished():
            continue
        if with_hosts and _is_for_hosts(pinned, model):
            open_checkpoint(replace(model, by_ranges=True), read_config(model.uri("config.json")), headers_only=True)
        else:
            get_run_logger().info(f"convert: {job.recipe.model.source}")
            run_here(job, Relay())
            cached = False
    directory = pinned.converted(pinned.model)
    result = {"source": pinned.model.source, "revision": pinned.model.revision, "directory": directory}
    show_markdown(table(list(result), [list(result.values())]), key="converted-model")
    return Outcome(result, cached)


def left_to_hosts(pinned: Pinned) -> list[ConvertJob]:
    """List the conversions that `convert` leaves out when it is told `with_hosts`."""
    pairs = zip(pinned.models(), pinned.conversions(), strict=True)
    return [job for model, job in pairs if _is_for_hosts(pinned, model) and not job.finished()]


def convert_on_hosts(jobs: list[ConvertJob], workers: Workers) -> bool:
    """Have the hosts convert these models, and say whether other flows had left anything to do."""
    with contextlib.ExitStack() as held:
        # These locks are taken in one order and before the run's own, so that no two flows deadlock.
        for folder in sorted({job.converted for job in jobs}):
            held.enter_context(locks.exclusive(folder, Relay()))
        outcomes = [hosts_convert(job, workers) for job in jobs]
    return not all(outcome.cached for outcome in outcomes)


@stage(retry_delays=(2, 10, 30))
def hosts_convert(job: ConvertJob, workers: Workers) -> Outcome:
    if job.finished():
        return Outcome({}, cached=True)
    get_run_logger().info(f"convert: {job.recipe.model.source}, on the hosts")
    return Outcome(workers.run(job, Relay()), cached=False)


def _is_for_hosts(pinned: Pinned, model: PinnedModel) -> bool:
    return has_remote_hosts(pinned.recipe) and model.is_readable_by_hosts(pinned.recipe.store)
