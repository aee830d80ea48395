"""Promotion makes a run the champion of its name, on the Hub and then in the store."""

from typing import cast

from huggingface_hub import constants

from tasks.checks.hub_access import check_access
from tasks.dispatch.leases import locks
from tasks.release import upload
from tasks.release.card import model_card
from tasks.release.catalogue import REWRITE, StoredRun, all_runs
from tasks.release.run_result import RunResult
from tasks.reporting.run_report import rewrite_report
from tasks.reporting.warnings import warn
from tpu_engine.errors import BadInput, PodtuneError
from tpu_engine.protocol.events import LogEvent, OnEvent
from tpu_engine.protocol.progress import reporting_progress
from tpu_engine.protocol.results import Publication
from tpu_engine.protocol.stages.export import ExportResult
from tpu_engine.protocol.stages.upload import Blob
from tpu_engine.recipe import Recipe
from tpu_engine.storage import champions, exports, records, store
from tpu_engine.weights.export.upload import missing_blobs, upload_blobs


def promote(
    run: StoredRun,
    recipe: Recipe,
    result: RunResult,
    action: champions.Action,
    on_event: OnEvent,
    *,
    is_uploaded: bool = False,
) -> tuple[Publication | None, bool]:
    """Promote a run, and return what was published and whether it was there already. The name's folder must be locked.

    The store changes last, so whatever fails before it is done again by the same command. Unless the hosts have
    just uploaded the weights, those that the Hub lacks go through this machine.
    """
    outcome = _make_champion(run, recipe, result, action, on_event, is_uploaded)
    history = champions.read_succession(run.home).history
    if replaced := [promotion.run for promotion in history if promotion.run != run.fingerprint]:
        rewrite_report(StoredRun(store.join(run.home, replaced[-1])))
    return outcome


def _make_champion(
    run: StoredRun, recipe: Recipe, result: RunResult, action: champions.Action, on_event: OnEvent, is_uploaded: bool
) -> tuple[Publication | None, bool]:
    folder, exported = exports.verified_export(run.directory)
    if exported.result != result["export"]:
        raise PodtuneError(f"another command has exported {run.id} meanwhile; run this one again")
    champion = champions.champion_of(run.home)
    if not recipe.publish:
        if champion != run.directory:
            champions.set_champion(run.directory, action, None)
        return None, False

    if earlier := earlier_publication(run, recipe, result):
        return earlier, True
    repo = upload.open_repository(recipe.publish)
    contents = upload.contents_of(run.directory, folder, exported)
    if not is_uploaded:
        _upload_from_here(repo.id, contents.weights, on_event)
    if champion:  # If this is cut short after the commit, the Hub no longer holds what that record says.
        store.remove(records.record_path(champion, "publish"))
    published = upload.commit(repo, contents, model_card(recipe, result), run.fingerprint)
    if recipe.gate or action != "promote":
        version = len(champions.read_succession(run.home).history) + 1
        published["tag"] = upload.tag(published, f"v{version}-{run.fingerprint[:8]}")
    champions.set_champion(run.directory, action, published["commit"])
    records.remember(run.directory, "publish", _publishing_inputs(recipe, result), published)
    return published, False


def earlier_publication(run: StoredRun, recipe: Recipe, result: RunResult) -> Publication | None:
    """Return what was published, if the Hub holds this very export and these scores."""
    if champions.champion_of(run.home) != run.directory:
        return None
    return records.recall(run.directory, "publish", _publishing_inputs(recipe, result))


def promote_by_hand(run: StoredRun, action: champions.Action, on_event: OnEvent) -> RunResult:
    """Promote a run with the publishing settings that it last had, and return its new result.json."""
    with locks.exclusive(run.home, on_event):
        result = _installed_result(run)
        recipe = run.recipe()
        if recipe.publish:
            check_access(recipe.publish)
        try:
            champions.read_succession(run.home)
        except store.DamagedFile:
            warn(f"The list of champions was damaged, and begins anew; it is kept as {champions.set_aside(run.home)}.")
            root, _, name = run.home.rsplit("/", 2)
            for other in all_runs(root, name):  # Any of them may have been the champion.
                rewrite_report(other)
        published, _ = promote(run, recipe, result, action, on_event)
        if published:
            result["publish"] = published
            store.write_json(store.join(run.directory, "result.json"), result)
        rewrite_report(run)
    return result


def _publishing_inputs(recipe: Recipe, result: RunResult) -> list[object]:
    assert recipe.publish
    return [constants.ENDPOINT, recipe.publish.model_dump(), result["export"], result["eval"].get("tuned")]


def _upload_from_here(repo: str, weights: list[Blob], on_event: OnEvent) -> None:
    if missing := missing_blobs(repo, weights):
        gigabytes = sum(blob.size for blob in missing) / 1e9
        on_event(LogEvent(message=f"upload: {gigabytes:.3g} GB, through this machine to {repo}"))
        with reporting_progress(on_event):
            upload_blobs(repo, missing)


def _installed_result(run: StoredRun) -> RunResult:
    """Return the run's result with the export and scores of its `model/`, since result.json may be of a later try."""
    folder, exported = exports.verified_export(run.directory)
    result = run.result()
    if "train" not in result:
        raise BadInput(f"{run.id} has no result of a finished run. {REWRITE}")
    evaluated = records.load_record(folder, "evaluate")
    is_scored = evaluated is not None and evaluated.read == exported.result.get("digest")
    result["model_dir"] = store.join(folder, "model")
    result["export"] = cast(ExportResult, exported.result)
    result["eval"] = evaluated.result if evaluated and is_scored else {}
    return result
