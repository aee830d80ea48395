"""This module reads rows of an embedding table that is split over the mesh."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from tpu_engine.hardware.sharding import axis_names, constrain, sharding


def look_up(table: Array, ids: Array, mesh: Mesh, dtype: str) -> Array:
    """Return `table[ids]` in `dtype`. The table is [vocab, width], and ids are [batch, length].

    Left to itself, the compiler replicates the result of a gather from a sharded table. Here the table stays where it
    is: each device reads its own part for its neighbours' tokens too, and they exchange what they have read.
    """
    if mesh.size == 1:
        return table[ids].astype(dtype)
    table_spec = sharding(mesh, table.shape, ("vocab", "embed")).spec
    ids_spec = sharding(mesh, ids.shape, ("batch", "length")).spec
    vocab_axes, width_axes = table_spec

    # This maps each mesh axis to the dimension of `ids` that it splits.
    splits = {axis: dimension for dimension, axes in enumerate(ids_spec) for axis in axis_names(axes)}

    def on_device(part: Array, ids: Array) -> Array:
        for axis in axis_names(width_axes):
            if axis in splits:
                ids = jax.lax.all_gather(ids, axis, axis=splits[axis], tiled=True)
        if vocab_axes:
            ids -= jax.lax.axis_index(vocab_axes) * len(part)
        is_here = (ids >= 0) & (ids < len(part))
        # Cast after the read, so that a common token's gradients are added in the table's type.
        rows = jnp.where(is_here[..., None], part[jnp.where(is_here, ids, 0)], 0).astype(dtype)
        for axis in reversed(axis_names(width_axes)):
            if axis in splits:
                rows = jax.lax.all_to_all(rows, axis, split_axis=splits[axis], concat_axis=2, tiled=True)
            else:
                rows = jax.lax.all_gather(rows, axis, axis=2, tiled=True)
        return rows[None]

    parts_spec = PartitionSpec(vocab_axes, *ids_spec)
    on_mesh = jax.shard_map(
        on_device, mesh=mesh, in_specs=(table_spec, ids_spec), out_specs=parts_spec, check_vma=False
    )
    return constrain(on_mesh(table, ids).sum(0), mesh, "batch", "length", None)
