"""Offloaded arrays are sharded in the hosts' memory, and come to their devices a part at a time."""

from typing import Any

import jax
from jax import Array

HOST_MEMORY = "pinned_host"


def is_on_host(x: Any) -> bool:
    """Tell whether an array, a tracer or an abstract array lies in the hosts' memory."""
    if isinstance(x, jax.core.Tracer):
        return jax.typeof(x).memory_space == jax.memory.Space.Host
    return getattr(getattr(x, "sharding", None), "memory_kind", None) == HOST_MEMORY


def in_memory(like: jax.ShapeDtypeStruct, kind: str) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=like.sharding.with_memory_kind(kind))


def on_devices(x: Array) -> Array:
    return jax.device_put(x, x.sharding.with_memory_kind("device")) if is_on_host(x) else x


def placed_like(x: Array, like: Any) -> Array:
    """Move an array to the hosts if `like` is there. This blocks, so the devices hold one such array at a time."""
    return jax.device_put(x, like.sharding).block_until_ready() if is_on_host(like) else x


def part_at(stack: Array, index: tuple[Any, ...]) -> Array:
    """Bring `stack[index]` to the devices, inside a compiled function."""
    if not is_on_host(stack):
        return stack[index]
    rest = stack.shape[len(index) :]
    starts = [*index, *[0] * len(rest)]
    part = jax.lax.dynamic_slice(stack, starts, (*[1] * len(index), *rest), allow_negative_indices=False)
    return jax.device_put(part, jax.memory.Space.Device).reshape(rest)
