"""Putting stored weights on devices. Each device reads only its own shard."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath
from jax.sharding import Mesh
from jax.typing import DTypeLike

from tpu_engine.hardware.sharding import sharding
from tpu_engine.models.shapes import Spec
from tpu_engine.weights.hf_checkpoint import Weight


def abstract(spec: Spec, mesh: Mesh, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(spec.shape, dtype, sharding=sharding(mesh, *spec))


def restore(folder: str, like: Any) -> Any:
    """The Orbax tree in `folder`, with the types and shardings of `like`.

    This goes straight to the handler, which has no barrier: a process that fails leaves no other waiting.
    """
    wanted = jax.tree.map(
        lambda x: ocp.ArrayRestoreArgs(sharding=x.sharding, global_shape=x.shape, dtype=x.dtype), like
    )
    return ocp.PyTreeCheckpointHandler().restore(
        epath.Path(folder), args=ocp.args.PyTreeRestore(like, restore_args=wanted, partial_restore=True)
    )


def read_weight(weight: Weight, spec: Spec, mesh: Mesh) -> jax.Array:
    """Straight from safetensors, without a conversion; the host holds one tensor at a time."""
    like = abstract(spec, mesh, weight.dtype)
    whole = jnp.zeros(like.shape, like.dtype, device=like.sharding)
    for index, part in weight.parts.items():
        tensor = part.read().astype(weight.dtype, copy=False)
        placed = sharding(mesh, tensor.shape, spec.axes[len(index) :])
        whole = _fill(
            whole, index, jax.make_array_from_callback(tensor.shape, placed, tensor.__getitem__), like.sharding
        )
    return whole


@partial(jax.jit, donate_argnums=0, static_argnums=3)
def _fill(whole: jax.Array, index: tuple[int, ...], part: jax.Array, placed: Any) -> jax.Array:
    return jax.lax.with_sharding_constraint(whole.at[index].set(part), placed)
