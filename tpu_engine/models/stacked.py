"""A layer takes its weight from the stack only where it uses it.

A slice that is taken earlier is a value like any other: the scan would keep one for each layer's gradient, and so hold
the model twice.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from tpu_engine.models.offloaded import part_at
from tpu_engine.models.quantized import Quantized


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class InStack:
    """This stands for one layer's part of a stack, which may be quantized or lie on the hosts."""

    stack: Any
    index: Any
    mesh: Mesh = field(metadata={"static": True})
    is_trained: bool = field(metadata={"static": True})


def is_in_stack(parameter: nnx.Param) -> bool:
    return isinstance(parameter.get_value(), InStack)


def is_frozen(parameter: nnx.Param) -> bool:
    """Tell whether a parameter is a layer's part of a stack whose gradient is not taken."""
    return is_in_stack(parameter) and not parameter.get_value().is_trained


def value_of(parameter: nnx.Param) -> Array:
    """Return a parameter as floats on the devices."""
    value = parameter.get_value()
    if not isinstance(value, InStack):
        return value
    part = jax.tree.map(lambda stack: part_at(stack, (value.index,)), value.stack)
    return part.expand(value.mesh) if isinstance(part, Quantized) else part


def move_stack(stack: Array, like: jax.ShapeDtypeStruct, rearrange: Callable[[Array], Array] = jnp.asarray) -> Array:
    """Give a stack the type and the sharding of `like`, a layer at a time. The compiler might gather all of it."""
    of_layer = like.sharding.update(spec=PartitionSpec(*like.sharding.spec[1:]))

    def moved(index: Array) -> Array:
        cast = jax.lax.optimization_barrier(part_at(stack, (index,)).astype(like.dtype))
        return jax.lax.with_sharding_constraint(rearrange(cast), of_layer)

    return jax.lax.map(moved, jnp.arange(len(stack)))
