"""How a recipe splits a model over a number of devices. It loads no JAX, so it is checked before any are requested."""

import math

from tpu_engine.errors import BadInput
from tpu_engine.models.architecture import Architecture
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.compute import Mesh


def mesh_sizes(recipe: Recipe, arch: Architecture, devices: int, training: bool = True) -> dict[str, int]:
    """The devices along each axis. Without a plan, `auto` shards the weights as far as they divide."""
    sizes = (recipe.compute.mesh or Mesh(dp=-1, fsdp=math.gcd(devices, arch.hidden))).sizes(devices)
    if arch.heads % sizes["tp"]:
        raise BadInput(f"compute.mesh: tp = {sizes['tp']} does not divide the model's {arch.heads} attention heads")
    if arch.hidden % sizes["fsdp"]:
        raise BadInput(
            f"compute.mesh: fsdp = {sizes['fsdp']} does not divide the hidden size {arch.hidden}; use dp too"
        )
    rows = recipe.train.batch_size // recipe.train.passes
    shards = sizes["dp"] * sizes["fsdp"]
    if training and rows % shards:
        raise BadInput(
            f"compute.mesh: dp x fsdp = {shards} does not divide train.batch_size / train.accumulation = {rows} rows"
        )
    return sizes
