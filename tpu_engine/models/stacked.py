"""A layer takes its weight from the stack only where it uses it.

A slice that is taken earlier is a value like any other: the scan would keep one for each layer's gradient, and so hold
the model twice.
"""

from dataclasses import dataclass, field
from typing import Any

import jax
from flax import nnx
from jax import Array
from jax.sharding import Mesh

from tpu_engine.models.offloaded import part_at
from tpu_engine.models.quantized import Quantized


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class InStack:
    """This stands for one layer's part of a stack, which may be quantized or lie on the hosts."""

    stack: Any
    index: Any
    mesh: Mesh = field(metadata={"static": True})


def is_in_stack(parameter: nnx.Param) -> bool:
    return isinstance(parameter.get_value(), InStack)


def value_of(parameter: nnx.Param) -> Array:
    """Return a parameter as floats on the devices."""
    value = parameter.get_value()
    if not isinstance(value, InStack):
        return value
    part = jax.tree.map(lambda stack: part_at(stack, (value.index,)), value.stack)
    return part.expand(value.mesh) if isinstance(part, Quantized) else part
