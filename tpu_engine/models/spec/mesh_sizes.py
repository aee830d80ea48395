"""A recipe's mesh is sized here without JAX, so that it can be checked before any device is requested."""

import math
from typing import NamedTuple

from tpu_engine.errors import BadInput
from tpu_engine.models.spec.architecture import STACKED, Architecture
from tpu_engine.models.spec.shapes import CacheSize
from tpu_engine.models.spec.weight_specs import weight_specs
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.compute import Mesh

SPLIT_BY_TP = {"heads", "mlp", "vocab"}
# A second copy of the weights and the prompts' activations may take this share of a device's memory.
MAX_DECODING_SHARE = 1 / 6


class DecodingWork(NamedTuple):
    weight_bytes: float  # The weights take this much in the compute type, on all devices together.
    prompts: int
    width: int
    itemsize: int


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


def decoding_sizes(arch: Architecture, sizes: dict[str, int], work: DecodingWork, memory: float) -> dict[str, int]:
    """Choose the mesh for decoding, on devices of `memory` bytes that train on `sizes`.

    `tp` splits the weights as far as the cache's heads divide, so that only activations travel. `fsdp` is the least
    that leaves room for the copy. Where there is no room, or nothing to gain, it is the training mesh.
    """
    room = MAX_DECODING_SHARE * memory
    if sizes["fsdp"] * sizes["sp"] == 1 or largest_transfer(arch) * work.itemsize > room:
        return sizes
    devices = math.prod(sizes.values())
    tp = math.gcd(devices, arch.heads, *_cached_heads(arch))
    for fsdp in range(1, devices // tp + 1):
        if devices % (tp * fsdp) or arch.hidden % fsdp or (fsdp > 1 and tp <= sizes["tp"]):
            continue
        prompts_here = math.ceil(work.prompts * tp / devices)
        activations = 4 * prompts_here * work.width * arch.hidden * work.itemsize
        if copy_bytes(arch, work, tp, fsdp) + activations <= room:
            return {"dp": devices // (tp * fsdp), "fsdp": fsdp, "tp": tp, "sp": 1}
    return sizes


def copy_bytes(arch: Architecture, work: DecodingWork, tp: int, fsdp: int) -> float:
    """Count the bytes of the weights that one device holds on a mesh for decoding."""
    specs = weight_specs(arch).values()
    unsplit = work.itemsize * sum(math.prod(spec.shape) for spec in specs if not SPLIT_BY_TP & set(spec.axes))
    return (max(work.weight_bytes - unsplit, 0) / tp + unsplit) / fsdp


def largest_transfer(arch: Architecture) -> int:
    """Count the most values that a device holds whole while the weights move: a table, or one layer of a stack."""
    specs = weight_specs(arch)
    return max(math.prod(spec.shape[1:] if name.startswith(STACKED) else spec.shape) for name, spec in specs.items())


def _cached_heads(arch: Architecture) -> list[int]:
    size = CacheSize(1, 1, "float32", False)
    specs = [spec for kind in arch.depths for spec in kind.state_specs(size).values()]
    return [count for spec in specs for count, axis in zip(spec.shape, spec.axes, strict=False) if axis == "heads"]
