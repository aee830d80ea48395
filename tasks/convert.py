"""The model's weights to Orbax, once for each content."""

from prefect import get_run_logger

from tasks.checks.pinning import Pinned
from tasks.dispatch import run_here
from tasks.reporting.artifacts import show_markdown
from tasks.reporting.markdown import table
from tasks.stage import Outcome, Relay, stage
from tpu_engine.storage import runs, store


@stage(retry_delays=(2, 10, 30))
def convert(pinned: Pinned) -> Outcome:
    jobs = pinned.conversions()
    todo = [job for job in jobs if store.sealed(job.converted, runs.FORMAT) is None]
    for job in todo:
        get_run_logger().info(f"convert: {job.recipe.model.source}")
        run_here(job, Relay())
    result = {"source": pinned.model.source, "revision": pinned.model.revision, "directory": jobs[0].converted}
    show_markdown(table(list(result), [list(result.values())]), key="converted-model")
    return Outcome(result, cached=not todo)
