"""A run's fingerprint is a digest of all that decides its weights. It names the run's folder."""

from collections.abc import Mapping
from typing import Any

from tpu_engine.recipe import Recipe
from tpu_engine.recipe.frozen_defaults import stated_settings
from tpu_engine.storage import store

# These keys say how training is computed, logged or saved. Every other key of `train` decides the weights.
NOT_IN_FINGERPRINT = {
    "accumulation",
    "remat",
    "save_every",
    "save_interval",
    "keep_checkpoints",
    "log_every",
    "time_limit",
    "profile",
}
METHOD_KEYS_LEFT_OUT = {"reward_timeout"}  # A reward that runs out of time ends the run, and changes no weight.
WARMUP_KEYS = ("warmup_steps", "warmup_ratio", "warmup_start")  # One that is still `auto` acts as 0.
# These keys say where the model lies, for which its digest stands, and how it is computed.
MODEL_KEYS_LEFT_OUT = {"source", "revision", "adapter", "adapter_revision", "attention"}


def fingerprint(
    recipe: Recipe,
    model_digest: str,
    data_digest: str,
    contents: Mapping[str, str],
    more: Mapping[str, Any],
    section: str | None,
) -> str:
    """Compute the fingerprint of a recipe whose defaults have been chosen.

    `contents` has a digest for each other model and file that the recipe names, to stand in for its place. `more` has
    any further settings on which the method depends, and `section` names the method's own part of the recipe.
    """
    unused = {key for key in WARMUP_KEYS if getattr(recipe.train, key) is None}
    if recipe.train.steps:
        unused.add("epochs")
    train = stated_settings(recipe.train, NOT_IN_FINGERPRINT | unused)
    settings = {
        "method": by_content(recipe.method, contents),
        "seed": recipe.seed,
        "model": stated_settings(recipe.model, MODEL_KEYS_LEFT_OUT),
        "train": by_content(train, contents),
        **more,
    }
    if section:
        settings[section] = by_content(stated_settings(getattr(recipe, section), METHOD_KEYS_LEFT_OUT), contents)
    if recipe.evaluate.selects:
        settings["evaluate"] = _selection(recipe, contents)
    return store.digest([model_digest, data_digest, settings])


def _selection(recipe: Recipe, contents: Mapping[str, str]) -> list[Any]:
    """List the settings that decide which step's weights are final."""
    evaluate = recipe.evaluate
    found: list[Any] = [evaluate.model_dump(include={"every", "best_by", "keep_best", "patience"})]
    found.append(contents.get("data.eval"))
    if (evaluate.best_by or recipe.filters()) and evaluate.metrics:
        found.append(by_content(evaluate.model_dump(include={"metrics", "max_new_tokens", "max_generated"}), contents))
    if "pass@" in (evaluate.best_by or ""):
        found.append([evaluate.samples, evaluate.temperature])
    return found


def by_content(value: Any, contents: Mapping[str, str]) -> Any:
    """Return the settings with a digest in the place of each path, also in FILE.py:FUNCTION."""
    if isinstance(value, dict):
        return {key: by_content(item, contents) for key, item in value.items()}
    if isinstance(value, list):
        return [by_content(item, contents) for item in value]
    if not isinstance(value, str):
        return value
    path = value.rpartition(":")[0]
    return contents[path] + value.removeprefix(path) if path in contents else contents.get(value, value)
