"""A quantized stack of matrices is held as integers with scales, and becomes floats again a layer at a time."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from tpu_engine.hardware.sharding import constrain, is_for_decoding, resting_sharding
from tpu_engine.models.spec.integer_formats import INTEGER_FORMATS
from tpu_engine.models.spec.shapes import Spec


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantized:
    """This holds a stack of matrices as integers, with a scale for each group of rows in a column.

    Grouping along a row would split the axis that fills a TPU's lanes. If the mesh cuts groups, each piece has a copy
    of its group's scale. So a device expands its own values alone, and to the same numbers on any mesh.
    """

    values: Any  # [..., rows, columns]
    scales: Any  # [..., groups, columns]
    axes: tuple[str | None, ...] = field(metadata={"static": True})  # These are the logical axes of one layer's part.
    dtype: str = field(metadata={"static": True})  # The values expand to this type.

    @classmethod
    def abstract(cls, spec: Spec, mesh: Mesh, integers: str, dtype: str) -> "Quantized":
        *outer, rows, columns = spec.shape
        resting = resting_sharding(mesh, *spec)
        rows_of_device = resting.shard_shape(spec.shape)[-2]
        scales_shape = (*outer, rows // math.gcd(rows_of_device, INTEGER_FORMATS[integers].group), columns)
        return cls(
            values=jax.ShapeDtypeStruct(spec.shape, integers, sharding=resting),
            scales=jax.ShapeDtypeStruct(scales_shape, "bfloat16", sharding=resting),
            axes=spec.axes[1:],
            dtype=dtype,
        )

    @property
    def unquantized(self) -> jax.ShapeDtypeStruct:
        """Describe the stack that this one is made from."""
        return jax.ShapeDtypeStruct(self.values.shape, self.dtype, sharding=self.values.sharding)

    def expand(self, mesh: Mesh) -> Array:
        """Return one layer's matrix as floats. The barrier keeps the compiler from widening it before the gather."""
        values = self.values
        scales = self.scales
        if not is_for_decoding(mesh):
            gathered = [None if axis == "embed" else axis for axis in self.axes]
            values, scales = jax.lax.optimization_barrier([constrain(x, mesh, *gathered) for x in (values, scales)])
        grouped = _in_groups(values, scales.shape[-2]).astype(self.dtype) * scales[..., None, :].astype(self.dtype)
        return grouped.reshape(values.shape)


@partial(jax.jit, static_argnums=1)
def quantize(stack: Array, like: Quantized) -> Quantized:
    """Round a stack to integers. A group's extreme value gets the lowest integer, which has no positive twin."""
    limits = jnp.iinfo(like.values.dtype)
    rows = stack.shape[-2]
    groups = rows // math.gcd(rows, INTEGER_FORMATS[like.values.dtype.name].group)
    pieces = like.scales.shape[-2] // groups

    def of_layer(weight: Array) -> tuple[Array, Array]:
        grouped = _in_groups(weight.astype(jnp.float32), groups)
        highest = grouped.max(-2)
        lowest = grouped.min(-2)
        scales = (jnp.where(highest > -lowest, highest, lowest) / limits.min).astype(like.scales.dtype)
        divisors = jnp.where(scales == 0, 1, scales).astype(jnp.float32)
        values = jnp.round(grouped / divisors[..., None, :]).clip(limits.min, limits.max)
        return values.reshape(weight.shape).astype(like.values.dtype), scales.repeat(pieces, axis=-2)

    values, scales = jax.lax.map(of_layer, stack)
    return replace(
        like,
        values=jax.lax.with_sharding_constraint(values, like.values.sharding),
        scales=jax.lax.with_sharding_constraint(scales, like.scales.sharding),
    )


def _in_groups(matrix: Array, groups: int) -> Array:
    return matrix.reshape(*matrix.shape[:-2], groups, -1, matrix.shape[-1])
