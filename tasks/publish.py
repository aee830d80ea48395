"""Promotion: the run goes to the Hub if its recipe says so, and becomes its name's champion."""

from prefect import get_run_logger

from tasks.artifacts import show_link
from tasks.release import catalogue
from tasks.release.promotion import promote
from tasks.run import Run
from tasks.stage import Outcome, stage
from tasks.warnings import warn
from tpu_engine import runs
from tpu_engine.errors import PodtuneError


@stage(2, 30, 120)
def publish(run: Run) -> Outcome | None:
    """None if nothing is on the Hub for it."""
    stored, logger = catalogue.StoredRun(run.directory), get_run_logger()
    with catalogue.exclusive(stored.home):
        champion = runs.champion_of(stored.home) or ""
        if run.recipe.gate and champion != run.directory and catalogue.was_promoted(stored):
            warn(f"{stored.id} was the champion and was replaced; `podtune runs promote` brings it back.", logger)
            return None
        if run.opponent is not None and champion not in (run.opponent, run.directory):
            raise PodtuneError("Another run became the champion meanwhile. The same command compares with that one.")
        published, cached = promote(stored, run.recipe, run.result())
    logger.info(f"{stored.id} is the champion" + (f", at {published['url']}" if published else ""))
    if not published:
        return None
    show_link(published["url"], key="published-model")
    return Outcome(published, cached)
