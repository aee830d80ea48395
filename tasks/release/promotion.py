"""Making a run its name's champion, on the Hub and then in the store."""

from typing import Any

from huggingface_hub import constants

from tasks.release import catalogue, upload
from tasks.release.card import model_card
from tasks.release.catalogue import StoredRun
from tpu_engine import runs, store
from tpu_engine.errors import BadInput
from tpu_engine.recipe import Recipe


def promote(
    run: StoredRun, recipe: Recipe, result: dict[str, Any], action: str = "promote"
) -> tuple[dict[str, Any], bool]:
    """Call under `registry.exclusive`. Returns what was published, and whether that was there already.

    The store changes last, so whatever fails before it is done again by the same command.
    """
    published, was_champion, earlier = {}, run.is_champion, None
    if settings := recipe.publish:
        inputs = [constants.ENDPOINT, settings.model_dump(), result["export"], result["eval"].get("tuned")]
        earlier = runs.read_record(run.directory, "publish", inputs) if was_champion else None
        published = earlier or upload.publish(settings, run.directory, model_card(recipe, result))
        if not earlier:
            if recipe.gate or action != "promote":
                number = len(runs.read_titles(run.home)["history"]) + (not was_champion)
                published["tag"] = upload.tag(published, f"v{number}-{run.id.rpartition('/')[2][:8]}")
            runs.write_record(run.directory, "publish", inputs, published)
    if not was_champion:
        catalogue.crown(run, action, published.get("commit"))
    return published, earlier is not None


def promote_by_hand(run: StoredRun, action: str) -> dict[str, Any]:
    """With the publishing settings that the run last had. Returns its new result.json."""
    recipe, result = run.recipe(), run.read("result.json")
    if not result.get("export") or not store.exists(store.join(run.directory, "model", "config.json")):
        raise BadInput(f"{run.id} has not exported a model")
    if recipe.publish:
        upload.check_access(recipe.publish)
    with catalogue.exclusive(run.home):
        if published := promote(run, recipe, result, action)[0]:
            store.write_json(store.join(run.directory, "result.json"), result := result | {"publish": published})
    return result
