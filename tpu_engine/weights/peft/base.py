"""Checking that a run's adapter is put on its own base, by comparison with the merged model of the same export."""

from dataclasses import replace
from typing import Any

import numpy as np
from huggingface_hub import metadata_load

from tpu_engine.errors import BadInput
from tpu_engine.models.spec.architecture import STACKED
from tpu_engine.storage import exports, runs, store
from tpu_engine.storage.model_files import ADAPTER_FOLDER, PinnedAdapter, PinnedModel, is_hub_id, pin_model
from tpu_engine.weights.convert.hf_checkpoint import peek, peek_base
from tpu_engine.weights.files.read import SAMPLED_ROWS, Weight

CARD = "README.md"
ROUNDING = 2**-8  # bfloat16 loses at most this share of a value. The base and the export may each have been rounded.
NOISE = 1e-6  # This allows for the error of sums in float32, and of float16's smallest values.


def check_base(model: PinnedModel) -> None:
    """Refuse a run's adapter on weights that it was not trained on, by a few rows of each kind of a layer's weights.

    The base is told by its values, so it may have moved, or be a copy in another type. Other adapters pass.
    """
    if model.adapter is None:
        return
    export = _exported_with(model.adapter)
    if export is None:
        return
    exported = _sample(peek(export))
    base = _sample(peek_base(model))
    if base.keys() == exported.keys():
        merged = _sample(peek(replace(model, adapter=replace(model.adapter, is_merged=True))))
        if all(_is_rounding_of(exported[name], merged[name], base[name]) for name in base):
            return
        if all(np.array_equal(base[name], exported[name]) for name in base):
            raise BadInput(
                f"model.adapter: {model.source} has {model.adapter.files.source} merged in already. "
                "Leave out the adapter, or make its base the model.source"
            )
    raise BadInput(
        f"model.adapter: {model.adapter.files.source} was trained on other weights than those of {model.source}. "
        f"Make its base the model.source, or use its merged model, {export.source}"
    )


def config_trained_under(adapter: PinnedAdapter) -> dict[str, Any]:
    """Return the `model.config` of the adapter's run, if the base computes otherwise without it."""
    run_dir = exports.run_that_holds(adapter.files.source)
    if run_dir is None or not store.exists(store.join(run_dir, "recipe.yaml")):
        return {}
    changes = runs.read_recipe(run_dir).model.config
    return changes if exports.computed_with(changes) else {}


def _folder_above(adapter: PinnedAdapter) -> str:
    """Name the folder whose `adapter/` holds the adapter, or else the adapter's own folder."""
    folder = store.real(adapter.files.source).rstrip("/")
    return folder if adapter.folder else folder.removesuffix(f"/{exports.ADAPTER}")


def _exported_with(adapter: PinnedAdapter) -> PinnedModel | None:
    """Find the merged model beside an adapter, in a run or in a repository that podtune published."""
    if is_hub_id(adapter.files.source):
        files = adapter.files
    elif exports.has_export(folder := _folder_above(adapter)):
        merged = store.join(folder, "model")
        return pin_model(merged) if store.exists(store.join(merged, "config.json")) else None
    elif store.exists(store.join(folder, "config.json")):
        files = pin_model(folder)
    else:
        return None
    has_both = files.has_safetensors() and ADAPTER_FOLDER + adapter.weight_file() in files.names
    if not has_both or CARD not in files.names:
        return None
    metadata = metadata_load(store.local_file(files.uri(CARD))) or {}
    return files if "podtune" in (metadata.get("tags") or ()) else None


def _sample(weights: dict[str, Weight]) -> dict[tuple[str, tuple[int, ...]], np.ndarray]:
    """Read the first rows of each stacked weight in the last layer that has it, by the weight's name and shape."""
    return {
        (name, weight.shape): weight.parts[max(weight.parts)].rows(0, SAMPLED_ROWS).astype(np.float32)
        for name, weight in weights.items()
        if name.startswith(STACKED)
    }


def _is_rounding_of(exported: np.ndarray, merged: np.ndarray, base: np.ndarray) -> bool:
    return bool(np.all(np.abs(exported - merged) <= ROUNDING * (np.abs(base) + np.abs(merged)) + NOISE))
