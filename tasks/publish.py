"""The publish stage makes a run its name's champion, and sends it to the Hub if its recipe says so."""

from prefect import get_run_logger

from tasks.dispatch import Workers, has_remote_hosts
from tasks.dispatch.leases import locks
from tasks.release.catalogue import StoredRun
from tasks.release.promotion import earlier_publication, promote
from tasks.release.upload import contents_of, open_repository
from tasks.reporting.artifacts import show_link
from tasks.reporting.warnings import warn
from tasks.run import Run
from tasks.stage import Outcome, Relay, stage
from tpu_engine.errors import PodtuneError
from tpu_engine.protocol.stages.upload import UploadJob
from tpu_engine.storage import champions
from tpu_engine.weights.export.upload import missing_blobs


def upload_from_hosts(run: Run, workers: Workers) -> None:
    """Have remote hosts upload the weights that `publish` is going to commit, before they are released."""
    if not run.recipe.publish or not has_remote_hosts(run.recipe) or run.objection:
        return
    stored = StoredRun(run.directory)
    champion = champions.champion_of(stored.home) or ""
    if _was_replaced(run, champion) or _was_overtaken(run, champion):
        return
    if not earlier_publication(stored, run.recipe, run.result()):
        run.save_result("unpublished")
        run.is_uploaded = upload(run, workers)


@stage(retry_delays=(2, 30, 120))
def upload(run: Run, workers: Workers) -> bool:
    """Upload the weights from the hosts, and say whether they are on the Hub now.

    The workers are not touched if the weights were there already.
    """
    assert run.recipe.publish
    exported = run.export_job.current_export()
    if exported is None or exported.record.result != run.outcomes["export"].result:
        return False  # `promote` says what has happened to it.
    repo = open_repository(run.recipe.publish)
    weights = contents_of(run.directory, exported.folder, exported.record).weights
    if missing_blobs(repo.id, weights):
        get_run_logger().info(f"upload: from the hosts to {repo.id}")
        workers.run(UploadJob(recipe=run.recipe, repo=repo.id, blobs=weights), Relay())
    return True


@stage(retry_delays=(2, 30, 120))
def publish(run: Run) -> Outcome | None:
    """Promote the run, and publish it if its recipe says so. Return None if nothing is on the Hub for it."""
    stored = StoredRun(run.directory)
    logger = get_run_logger()
    with locks.exclusive(stored.home, Relay()):
        champion = champions.champion_of(stored.home) or ""
        if _was_replaced(run, champion):
            warn(f"{stored.id} was the champion and was replaced; `podtune runs promote` brings it back.", logger)
            return None
        if _was_overtaken(run, champion):
            raise PodtuneError("Another run became the champion meanwhile. Run it again to compare with that one.")
        published, cached = promote(stored, run.recipe, run.result(), "promote", Relay(), is_uploaded=run.is_uploaded)
    logger.info(f"{stored.id} is the champion" + (f", at {published['url']}" if published else ""))
    if not published:
        return None
    show_link(published["url"], key="published-model")
    return Outcome(published, cached)


def _was_replaced(run: Run, champion: str) -> bool:
    return bool(run.recipe.gate) and champion != run.directory and StoredRun(run.directory).was_promoted


def _was_overtaken(run: Run, champion: str) -> bool:
    """Tell whether the champion is no longer the one that the gate compared the run with."""
    return run.champion is not None and champion not in (run.champion, run.directory)
