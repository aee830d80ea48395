"""The export stage: write the model, read it back, and compare it with the trainer's."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from tpu_engine import store
from tpu_engine.errors import PodtuneError
from tpu_engine.evaluation.held_out import mean_loss
from tpu_engine.hub import pin_model
from tpu_engine.job import emit
from tpu_engine.model import Model, manifest
from tpu_engine.models.architecture import weight_specs
from tpu_engine.models.config import read_config
from tpu_engine.models.families import architecture
from tpu_engine.models.layers import Weights
from tpu_engine.objectives.base import Feed
from tpu_engine.sharding import any_process
from tpu_engine.weights import saving
from tpu_engine.weights.checkpoint import open_checkpoint
from tpu_engine.weights.files import read_header
from tpu_engine.weights.loading import abstract, checksum, read_weight, restore

ROUNDING_TOLERANCE = 0.01  # Of the loss, for a 16-bit export.
FLOAT32_TOLERANCE = 1e-3
ROWS_COMPARED = 16


def export(feed: Feed, trained: Callable[[], Weights], converted: str, run_dir: str) -> dict[str, Any]:
    """`trained` reads the final weights. Only one copy of the model is on the devices at a time."""
    # Compared in float32, or the compute type's own rounding would hide the export's.
    setup = feed.model.setup
    kernel = "sdpa" if setup.attention == "cudnn" else setup.attention
    model = feed.model = replace(feed.model, setup=replace(setup, dtype="float32", attention=kernel))
    source, asked, folder = manifest(converted), model.recipe.export.dtype, store.join(run_dir, "model")

    def load() -> Weights:
        specs = weight_specs(model.setup.arch)
        base = {name: abstract(specs[name], model.setup.mesh, source["dtypes"][name]) for name in model.frozen()}
        return (restore(store.join(converted, "weights"), base) if base else {}) | trained()

    def loss(weights: Weights) -> float:
        with jax.default_matmul_precision("highest"):
            return mean_loss(feed, weights, max(ROWS_COMPARED, model.recipe.train.batch_size))

    def write_and_reload(weights: Weights, dtype: str) -> float:
        _clear(folder)
        merged = _merge(weights, model.setup.lora_scale, dtype)
        saving.write_model(model, merged, folder)
        if jax.process_index() == 0:
            saving.write_side_files(model, store.join(converted, "source"), folder, dtype)
        written = checksum(merged)
        merged.clear()
        any_process(False)
        return loss(_reload(model, folder, written))

    weights = load()
    result: dict[str, Any] = {"dtype": source["dtype"] if asked == "auto" else asked, "trainer_loss": loss(weights)}
    if model.recipe.model.lora:
        _export_adapter(model, weights, store.join(run_dir, "adapter"))
    result["reloaded_loss"] = write_and_reload(weights, result["dtype"])
    before, after = result["trainer_loss"], result["reloaded_loss"]
    if result["dtype"] != "float32" and abs(after - before) > ROUNDING_TOLERANCE * abs(before):
        result["note"] = f"Rounding to {result['dtype']} moves the loss from {before:.4g} to {after:.4g}, over 1%"
        result["note"] += ", so the export is float32." if asked == "auto" else "; export.dtype: float32 avoids that."
        emit("log", level="warning", message=result["note"])
        if asked == "auto":
            result.update(dtype="float32", reloaded_loss=write_and_reload(load(), "float32"))
    if result["dtype"] == "float32" and abs(result["reloaded_loss"] - before) > FLOAT32_TOLERANCE * max(1, abs(before)):
        raise PodtuneError(f"the export's loss is {result['reloaded_loss']}, and the trainer's is {before}")
    return result


def _clear(folder: str) -> None:
    any_process(False)
    if jax.process_index() == 0:
        store.remove(folder)


def _merge(weights: Weights, scale: float, dtype: str) -> Weights:
    """Empties `weights` as it goes."""
    merged = {}
    for name in [name for name in weights if "lora_" not in name]:
        module, _, leaf = name.rpartition(".")
        pair = [weights.pop(f"{module}.lora_{x}") for x in "BA" if leaf == "weight" and f"{module}.lora_{x}" in weights]
        merged[name] = _merge_one(weights[name], pair, scale, dtype, weights.pop(name).sharding)
    return merged


@partial(jax.jit, static_argnums=(2, 3, 4))
def _merge_one(weight: jax.Array, pair: list[jax.Array], scale: float, dtype: str, placed: Any) -> jax.Array:
    if pair:
        weight = weight.astype("float32") + scale * jax.numpy.matmul(pair[0], pair[1], precision="highest")
    return jax.lax.with_sharding_constraint(weight.astype(dtype), placed)


def _reload(model: Model, folder: str, written: int) -> Weights:
    """By the path that any checkpoint takes in."""
    pinned = pin_model(folder)
    config, specs = read_config(pinned.uri("config.json")), weight_specs(model.setup.arch)
    if architecture(config) != model.setup.arch:
        raise PodtuneError(f"{folder}/config.json does not describe the model that was trained")
    weights = {
        name: read_weight(w, specs[name], model.setup.mesh) for name, w in open_checkpoint(pinned, config).items()
    }
    if checksum(weights) != written:
        raise PodtuneError(f"the weights read back from {folder} are not the trained weights")
    return weights


def _export_adapter(model: Model, weights: Weights, folder: str) -> None:
    _clear(folder)
    saving.write_adapter(model, weights, folder)
    any_process(False)
    stored, specs = read_header(store.join(folder, saving.ADAPTER_FILE)), model.added_specs()
    reloaded = {name: np.zeros(spec.shape, np.float32) for name, spec in specs.items()}
    for name, (weight, index, _) in saving.adapter_table(model).items():
        reloaded[weight][index] = stored[name].read()
    if checksum(reloaded) != checksum({name: weights[name] for name in specs}):
        raise PodtuneError(f"the adapter read back from {folder} is not the trained adapter")
