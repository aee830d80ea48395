"""In a model with several residual streams, learned gates join each branch to them.

The streams are [batch, length, streams, hidden], and every gate is computed from all of them after their norm.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from tpu_engine.hardware.sharding import constrain
from tpu_engine.models.modules import Linear


def read(linear: Mapping[str, Linear], name: str, normed: Array, seeds: Array | None) -> Array:
    """Return a branch's input: the mean of the streams, with a gate on each value."""
    narrow = linear[f"{name}_read_down"](_side_by_side(normed), seeds) / normed.shape[2]
    up = linear[f"{name}_read_up"]
    # In decoding the gates come split as their matrix is, and that must not spread to the streams.
    gates = constrain(up(jax.nn.silu(narrow), seeds), up.setup.mesh, "batch", "length", None)
    return (jax.nn.sigmoid(gates).reshape(normed.shape) * normed).mean(2)


def spread(linear: Mapping[str, Linear], name: str, normed: Array, y: Array, seeds: Array | None) -> Array:
    """Return what a branch's output `y` adds to each stream, which is between none of it and twice."""
    shares = 2 * jax.nn.sigmoid(linear[f"{name}_write"](_side_by_side(normed), seeds) / normed.shape[2])
    return shares[..., None] * y[:, :, None]


def _side_by_side(x: Array) -> Array:
    return jnp.reshape(x, (*x.shape[:2], -1))
