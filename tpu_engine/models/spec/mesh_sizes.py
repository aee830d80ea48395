"""A recipe's mesh is sized here without JAX, so that it can be checked before any device is requested."""

import math

from tpu_engine.errors import BadInput
from tpu_engine.models.spec.architecture import Architecture
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.compute import Mesh


def mesh_sizes(recipe: Recipe, arch: Architecture, devices: int) -> dict[str, int]:
    """Count the devices along each axis. Without a plan, `auto` shards the weights as far as they divide."""
    mesh = recipe.compute.mesh or Mesh(dp=-1, fsdp=math.gcd(devices, arch.hidden))
    sizes = mesh.sizes(devices)
    if arch.heads % sizes["tp"]:
        raise BadInput(f"compute.mesh: tp = {sizes['tp']} does not divide the model's {arch.heads} attention heads")
    if arch.hidden % sizes["fsdp"]:
        raise BadInput(
            f"compute.mesh: fsdp = {sizes['fsdp']} does not divide the hidden size {arch.hidden}; use dp too"
        )
    return sizes
