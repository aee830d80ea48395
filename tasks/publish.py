"""Promotion: the run goes to the Hub if its recipe says so, and becomes its name's champion."""

from prefect import get_run_logger

from tasks.dispatch import locks
from tasks.release.catalogue import StoredRun
from tasks.release.promotion import promote
from tasks.reporting.artifacts import show_link
from tasks.reporting.warnings import warn
from tasks.run import Run
from tasks.stage import Outcome, Relay, stage
from tpu_engine.errors import PodtuneError
from tpu_engine.storage import champions


@stage(retry_delays=(2, 30, 120))
def publish(run: Run) -> Outcome | None:
    """None if nothing is on the Hub for it."""
    stored = StoredRun(run.directory)
    logger = get_run_logger()
    with locks.exclusive(stored.home, Relay()):
        champion = champions.champion_of(stored.home) or ""
        if run.recipe.gate and champion != run.directory and stored.was_promoted:
            warn(f"{stored.id} was the champion and was replaced; `podtune runs promote` brings it back.", logger)
            return None
        if run.champion is not None and champion not in (run.champion, run.directory):
            raise PodtuneError("Another run became the champion meanwhile. The same command compares with that one.")
        published, cached = promote(stored, run.recipe, run.result())
    logger.info(f"{stored.id} is the champion" + (f", at {published['url']}" if published else ""))
    if not published:
        return None
    show_link(published["url"], key="published-model")
    return Outcome(published, cached)
