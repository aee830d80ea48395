"""This checks that a run can go on from the checkpoint in `train.start_from`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tpu_engine.errors import BadInput
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.user_code import short_name
from tpu_engine.storage import records, runs, store
from tpu_engine.storage.kept_checkpoints import KeptCheckpoint, checkpoint_at, final_checkpoint, kept_steps
from tpu_engine.storage.model_files import PinnedModel
from tpu_engine.weights.convert.model_source import model_digest_of_run

REMEDY = "To train on from its weights alone, make the run model.source"


def pin_start(recipe: Recipe, model: PinnedModel) -> KeptCheckpoint | None:
    """Find the checkpoint that the recipe starts from, if any.

    It must be of the same model, trained in the same way.
    """
    named = recipe.train.start_from
    if named is None and recipe.train.keep_schedule:
        raise BadInput("train.keep_schedule needs train.start_from")
    if named is None:
        return None
    with _naming_the_key():
        start = checkpoint_at(named) or final_checkpoint(named)
        if store.is_local(named) and not store.is_local(recipe.store) and recipe.compute.target != "local":
            raise BadInput(f"the hosts cannot read {named}; copy that run to a gs:// location")
        theirs = _state_settings(runs.read_recipe(start.run_dir))
        for key, value in _state_settings(recipe).items():
            if value != theirs[key]:
                raise BadInput(f"that run has {key}: {theirs[key]}, and this recipe has {value}. {REMEDY}")
        if model_digest_of_run(start.run_dir) != model.digest():
            raise BadInput(f"that run trained another model: keep the model section that it had. {REMEDY}")
    return start


def require_start(start: KeptCheckpoint, run_dir: str) -> None:
    """The checkpoint must be there until the new run has one of its own."""
    if not kept_steps(run_dir) and records.load_record(run_dir, "train") is None:
        with _naming_the_key():
            start.require()


def _state_settings(recipe: Recipe) -> dict[str, Any]:
    """Return the settings that give a checkpoint's arrays their meaning, beyond the model's files."""
    in_files = ("source", "revision", "adapter", "adapter_revision", "config", "add_tokens")
    free = {**dict.fromkeys((*in_files, "dtype", "attention"), True), "lora": {"dropout"}}
    model = recipe.model.model_dump(exclude=free)  # type: ignore[arg-type]
    settings = {f"model.{key}": value for key, value in model.items()}
    named = {"method": recipe.method, "train.optimizer": recipe.train.optimizer}
    if recipe.code_summary:  # A user's file may have moved, or have changed in its place.
        named |= {key: f"{short_name(named[key])} (code {code})" for key, code in recipe.code_summary.digests.items()}
    return named | settings


@contextlib.contextmanager
def _naming_the_key() -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput(f"train.start_from: {error}") from None
