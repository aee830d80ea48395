"""The model's weights to Orbax, once for each content."""

from prefect import get_run_logger
from prefect.artifacts import create_markdown_artifact

from tasks.dispatch import run_here
from tasks.pin import Pinned
from tasks.stage import Outcome, Relay, stage
from tpu_engine import runs, store
from tpu_engine.job import Job
from tpu_engine.markdown import table


@stage(2, 10, 30)
def convert(pinned: Pinned) -> Outcome:
    folder = pinned.converted
    cached = store.sealed(folder, runs.FORMAT) is not None
    get_run_logger().info(f"convert: {'already done' if cached else 'starting'}")
    if not cached:
        run_here(Job(stage="convert", recipe=pinned.recipe, converted=folder), Relay())
    result = {"source": pinned.model.source, "revision": pinned.model.revision, "directory": folder}
    create_markdown_artifact(table(list(result), [list(result.values())]), key="converted-model")
    return Outcome(result, cached)
