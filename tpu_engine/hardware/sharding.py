"""This module makes the mesh, and has the one table from logical axes to the mesh's axes."""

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
    "mlp": ("tp",),
    "vocab": ("tp",),
    "kernel_heads": ("tp", "sp"),  # A fused kernel needs whole rows, so there sp splits the heads instead.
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


def resized(mesh: Mesh, sizes: dict[str, int]) -> Any:
    """Give a mesh's axes other sizes. The devices keep their order, which a program cannot change."""
    if isinstance(mesh, AbstractMesh):
        return mesh.update(axis_sizes=tuple(sizes.values()))
    return Mesh(mesh.devices.reshape(tuple(sizes.values())), mesh.axis_names, axis_types=mesh.axis_types)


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


def shards(mesh: Mesh, axis: str) -> int:
    """Count the parts into which the mesh splits a logical axis."""
    return math.prod(mesh.shape[name] for name in AXES[axis])


def sharding(mesh: Mesh, shape: Sequence[int] = (), axes: Sequence[str | None] = ()) -> NamedSharding:
    """Shard an array by its logical axes. A mesh axis that does not divide its dimension is left out."""
    spec = []
    for size, axis in zip(shape, axes, strict=False):
        used = []
        for name in AXES[axis] if axis else ():
            if size % mesh.shape[name] == 0:
                used.append(name)
                size //= mesh.shape[name]
        spec.append(tuple(used) or None)
    return NamedSharding(mesh, PartitionSpec(*spec))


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
