"""This module makes the meshes, and has the tables from logical axes to a mesh's axes."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils, multihost_utils
from jax.sharding import AbstractDevice, AbstractMesh, Mesh, NamedSharding, PartitionSpec

from tpu_engine.hardware.specs import UNKNOWN_CHIP, Chip, PlannedChip, TpuChip, chip_named

AXES = {
    "batch": ("dp", "fsdp"),
    "length": ("sp",),
    "tokens": ("dp", "fsdp", "sp"),  # This is batch and length as one axis.
    "embed": ("fsdp", "sp"),  # Only weights have this axis, which is gathered a layer at a time.
    "heads": ("tp",),
    "whole_heads": ("tp",),  # Unlike `heads`, this is never cut within a head, even at rest.
    "mlp": ("tp",),
    "vocab": ("tp",),
    "kernel_heads": ("tp", "sp"),  # A fused kernel needs whole rows, so there sp splits the heads instead.
    "experts": (),
    "rows": ("dp", "fsdp"),  # These are the rows of a cache, and of what meets it.
    "query_heads": (),  # These heads share a key head.
}

WEIGHT_AXES = ("tp", "fsdp", "sp")
# In decoding only activations travel. So every axis that splits the weights acts as `tp` does, and none splits a batch.
DECODING_AXES = AXES | {
    "batch": ("dp",),
    "length": (),
    "tokens": ("dp",),
    "heads": WEIGHT_AXES,
    "mlp": WEIGHT_AXES,
    "kernel_heads": WEIGHT_AXES,
    "rows": ("dp", *WEIGHT_AXES),
    "query_heads": WEIGHT_AXES,
}
LAST_SERVED = ("rows", "query_heads")  # In this order, these take the mesh axes that an array's heads have left.

# In a matrix that rests, each mesh axis splits the first of these dimensions that it divides.
RESTING_AXES = {
    "tp": ("heads", "whole_heads", "mlp", "vocab"),
    "fsdp": ("experts", "heads", "mlp", "embed"),
    "sp": ("experts", "heads", "mlp", "embed"),
}


def make_mesh(sizes: dict[str, int], devices: Sequence[Any]) -> Mesh:
    grid = mesh_utils.create_device_mesh(tuple(sizes.values()), devices, allow_split_physical_axes=True)
    return Mesh(grid, tuple(sizes), axis_types=(jax.sharding.AxisType.Auto,) * len(sizes))


def absent_tpu_mesh(sizes: dict[str, int], chip: TpuChip) -> Any:
    """Make a mesh of TPUs that are not here. Programs can be traced and lowered on it, but not compiled."""
    cores = 2 if chip.dimensions == 3 and chip.devices_per_chip == 1 else 1
    device = AbstractDevice(chip.device_kind, cores, "tpu")
    axis_types = (jax.sharding.AxisType.Auto,) * len(sizes)
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), axis_types, abstract_device=device)


def decoding_mesh(mesh: Mesh) -> Any:
    """Cut the axes that split the weights into their prime factors, such as `fsdp` of 4 into `fsdp.0` and `fsdp.1`.

    A part of an axis can then split a few heads, and the rest of it the rows. Every device keeps its place.
    """
    sizes = {"dp": mesh.shape["dp"]}
    for name, size in list(mesh.shape.items())[1:]:
        sizes |= {f"{name}.{number}": factor for number, factor in enumerate(_prime_factors(size))}
    axis_types = (jax.sharding.AxisType.Auto,) * len(sizes)
    if isinstance(mesh, AbstractMesh):
        return AbstractMesh(tuple(sizes.values()), tuple(sizes), axis_types, abstract_device=mesh.abstract_device)
    return Mesh(mesh.devices.reshape(tuple(sizes.values())), tuple(sizes), axis_types=axis_types)


def _prime_factors(number: int) -> list[int]:
    if number == 1:
        return []
    least = next(factor for factor in range(2, number + 1) if number % factor == 0)
    return [least, *_prime_factors(number // least)]


def is_for_decoding(mesh: Mesh) -> bool:
    return "fsdp" not in mesh.shape


def axis_parts(mesh: Mesh, names: Sequence[str]) -> tuple[str, ...]:
    """Name the parts that these axes have on a mesh for decoding. On any other mesh, an axis is its only part."""
    return tuple(part for name in names for part in mesh.axis_names if part.partition(".")[0] == name)


def axis_names(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """List the mesh axes in one entry of a `PartitionSpec`."""
    return (entry,) if isinstance(entry, str) else entry or ()


def _first_device(mesh: Mesh) -> Any:
    return mesh.abstract_device if isinstance(mesh, AbstractMesh) else mesh.devices.flat[0]


def platform(mesh: Mesh) -> str:
    return _first_device(mesh).platform


def chip_of(mesh: Mesh) -> Chip:
    """Return the figures of the mesh's devices. Only a GPU that the table lacks is asked, and so must be a real one."""
    device = _first_device(mesh)
    chip = chip_named(device.device_kind)
    if chip is UNKNOWN_CHIP and device.device_kind.startswith("NVIDIA"):
        return Chip(compute_capability=float(device.compute_capability))
    return chip


def host_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def device_memory(mesh: Mesh) -> int:
    """Return one device's memory in bytes.

    A TPU's figure comes from `specs.py`, so that a plan chooses as the run will.
    So does that of a GPU that is not here.
    """
    chip = chip_of(mesh)
    stats = None if isinstance(chip, TpuChip) else jax.local_devices()[0].memory_stats()
    if isinstance(chip, PlannedChip) and not stats:
        return int(chip.usable_gib * 2**30)
    if stats:
        return stats["bytes_limit"]
    # The CPU's devices share memory with each other. Every process must choose alike, so free memory is no guide.
    return host_memory() // mesh.size


def round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def _mesh_axes(mesh: Mesh, axis: str) -> tuple[str, ...]:
    return axis_parts(mesh, DECODING_AXES[axis]) if is_for_decoding(mesh) else AXES[axis]


def shards(mesh: Mesh, axis: str) -> int:
    """Count the parts into which the mesh splits a logical axis."""
    return math.prod(mesh.shape[name] for name in _mesh_axes(mesh, axis))


def sharding(mesh: Mesh, shape: Sequence[int] = (), axes: Sequence[str | None] = ()) -> NamedSharding:
    """Shard an array by its logical axes. A mesh axis is left out where it does not divide, or is already taken."""
    axes = axes[: len(shape)]
    first_served = [axis for axis in axes if axis and axis not in LAST_SERVED]
    splits: dict[str | None, tuple[str, ...]] = {}
    for axis in [*first_served, *(axis for axis in LAST_SERVED if axis in axes)]:
        size = shape[axes.index(axis)]
        taken = {name for names in splits.values() for name in names}
        splits[axis] = ()
        for name in _mesh_axes(mesh, axis):
            if name not in taken and size % mesh.shape[name] == 0:
                splits[axis] += (name,)
                size //= mesh.shape[name]
    return NamedSharding(mesh, PartitionSpec(*(splits.get(axis) or None for axis in axes)))


def resting_sharding(mesh: Mesh, shape: Sequence[int], axes: Sequence[str | None]) -> NamedSharding:
    """Shard a matrix so that decoding can use it where it lies: by experts, heads or width, as far as they divide.

    Each device has the same part on a mesh and on its `decoding_mesh`. Training gathers it as it does any other.
    """
    sizes = dict(zip(axes, shape, strict=True))
    splits: dict[str | None, tuple[str, ...]] = dict.fromkeys(axes, ())
    for name, wanted in RESTING_AXES.items():
        parts = axis_parts(mesh, [name])
        count = math.prod(mesh.shape[part] for part in parts)
        axis = next((axis for axis in wanted if axis in sizes and sizes[axis] % count == 0), None)
        if axis and count > 1:
            splits[axis] += parts
            sizes[axis] //= count
    return NamedSharding(mesh, PartitionSpec(*(splits[axis] or None for axis in axes)))


def constrain(x: jax.Array, mesh: Mesh, *axes: str | None) -> jax.Array:
    return jax.lax.with_sharding_constraint(x, sharding(mesh, x.shape, axes))


def any_process(flag: bool) -> bool:
    """Tell whether the flag is set anywhere. Every process must call this, so it is a barrier too."""
    if jax.process_count() == 1:
        return flag
    return bool(multihost_utils.process_allgather(np.bool_(flag)).any())


def on_first_process(action: Callable[[], None]) -> None:
    """Do something to the store once, while every other process waits."""
    any_process(False)
    if jax.process_index() == 0:
        action()
    any_process(False)
