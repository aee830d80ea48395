"""After a fault, a model takes the next leaner value of a setting. A setting that the recipe fixes never changes."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from tpu_engine.errors import BadInput, PodtuneError
from tpu_engine.hardware.sharding import shards
from tpu_engine.models.kernels.attention import smaller_block
from tpu_engine.planning.on_devices.faults import MEMORY_REMEDY, VMEM_REMEDY, Fault
from tpu_engine.planning.on_devices.kernel_check import PLAIN_ATTENTION
from tpu_engine.recipe import Recipe
from tpu_engine.weights.sharded_model import ShardedModel

LEANER_REMAT = {"none": "dots", "dots": "full"}


class StepDown(NamedTuple):
    model: ShardedModel
    change: str  # These words name the new setting.
    is_fallback: bool = False  # If true, a plain kernel has taken a fused one's place.


def with_train_keys(model: ShardedModel, **keys: Any) -> ShardedModel:
    train = model.recipe.train.model_copy(update=keys)
    return replace(model, recipe=model.recipe.model_copy(update={"train": train}))


def step_down(model: ShardedModel, asked: Recipe, fault: Fault, program: str, rows: int) -> StepDown:
    """Answer a fault of a program whose steps have so many rows, or refuse the run if no setting is left to change.

    `asked` is the recipe as the user wrote it. The model's own has the values that were chosen for `auto` so far.
    """
    if fault.kind == "memory":
        return _with_less_memory(model, asked, fault, program, rows)
    if fault.kind == "vmem" and fault.layers == "attention" and (smaller := _with_smaller_blocks(model)):
        return smaller
    return _with_plain_kernel(model, fault)


def _with_less_memory(model: ShardedModel, asked: Recipe, fault: Fault, program: str, rows: int) -> StepDown:
    train = model.recipe.train
    remedies = []

    if program == "train" and train.remat in LEANER_REMAT:  # No other program has a gradient.
        remat = LEANER_REMAT[train.remat]
        if asked.train.remat == "auto":
            return StepDown(with_train_keys(model, remat=remat), f"remat {remat}")
        remedies.append("train.remat")

    rows_per_shard = math.ceil(rows / shards(model.setup.mesh, "batch"))
    at_once = math.ceil(rows_per_shard / train.passes)
    if at_once > 1:
        passes = math.ceil(rows_per_shard / math.ceil(at_once / 2))
        if asked.train.accumulation is None:
            return StepDown(with_train_keys(model, accumulation=passes), f"accumulation {passes}")
        remedies.append("train.accumulation")

    # Splash's blocks lie in VMEM, so smaller ones would spare nothing here.
    if model.setup.attention != "splash" and (smaller := _with_smaller_blocks(model)):
        return smaller
    if model.setup.attention in ("vanilla", "sdpa") and asked.model.attention == model.setup.attention:
        remedies.append("model.attention")

    unfix = f"set {' and '.join(remedies)} to auto, " if remedies else ""
    raise BadInput(f"this job does not fit its devices. {fault.message} To make it fit, {unfix}{MEMORY_REMEDY}")


def _with_smaller_blocks(model: ShardedModel) -> StepDown | None:
    block = smaller_block(model.setup)
    if block is None:
        return None
    smaller = replace(model, setup=replace(model.setup, block_limit=block))
    return StepDown(smaller, f"attention blocks of {block}")


def _with_plain_kernel(model: ShardedModel, fault: Fault) -> StepDown:
    """Fall back. The recipe takes the plain attention too, since the method's other models go by that."""
    recipe = model.recipe
    if fault.layers == "experts" and model.setup.grouped != "tiled":
        plain = replace(model, setup=replace(model.setup, grouped="tiled"))
        return StepDown(plain, "the experts' plain product", is_fallback=True)
    if fault.layers == "attention" and recipe.model.attention in ("auto", "flash"):
        recipe = recipe.model_copy(update={"model": recipe.model.model_copy(update={"attention": "blockwise"})})
        plain = replace(model, recipe=recipe, setup=replace(model.setup, attention="blockwise"))
        return StepDown(plain, "blockwise attention", is_fallback=True)
    if fault.kind == "vmem":
        raise BadInput(f"this job does not fit its devices. {fault.message} {VMEM_REMEDY}")
    if fault.layers == "attention" and recipe.model.attention not in PLAIN_ATTENTION:
        remedy = "Set it to auto, which falls back to a plain kernel"
        raise BadInput(f"model.attention: {recipe.model.attention} cannot be used here. {fault.message} {remedy}")
    raise PodtuneError(f"{fault.message} The kernels are the plain ones already")
