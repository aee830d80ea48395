"""How attention learns where tokens are: rotations of q and k, or biases on the scores."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tpu_engine.models.architecture import Alibi, Encoder
from tpu_engine.models.rope import Rope

Turn = tuple[Array, Array]
"""Cosines and sines, each [batch, length, 1, pairs]."""


def rotation(rope: Rope, positions: Array) -> Turn:
    """`positions` is [batch, length, 1], or has one position for each pair."""
    angles = positions[:, :, None] * jnp.array(rope.frequencies, jnp.float32)
    return jnp.cos(angles) * rope.amplitude, jnp.sin(angles) * rope.amplitude


def rotate(x: Array, turn: Turn, interleaved: bool) -> Array:
    """Interleaved pairs come out as halves. Queries and keys are reordered alike, so no score changes."""
    (cos, sin), size = turn, 2 * turn[0].shape[-1]
    first, second = (x[..., :size:2], x[..., 1:size:2]) if interleaved else jnp.split(x[..., :size], 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, x[..., size:]], axis=-1)


def count_within(values: Array, positions: Array) -> Array:
    """A running sum along each row that starts again with each example. Not for rows with branches."""
    sums = values.cumsum(1)
    return sums - jnp.take_along_axis(sums - values, jnp.arange(values.shape[1]) - positions, axis=1)


def alibi_bias(alibi: Alibi, head_dim: int, queries: Array, keys: Array) -> Array:
    """From positions [batch, 1, queries, 1] and [batch, 1, 1, keys], as in `attention.Rules.bias`."""
    slopes = jnp.array(alibi.slopes, jnp.float32)[:, None, None]
    if not alibi.rounded:
        return slopes * (keys - queries)
    return _rounded(_rounded(slopes) * _rounded(keys.astype(jnp.float32))) * head_dim**-0.5


def _rounded(x: Array) -> Array:
    return jax.lax.reduce_precision(x, 8, 7)  # The compiler would skip a cast to bfloat16 and back.


def bucket_bias(encoder: Encoder, table: Array, causal: bool, queries: Array, keys: Array) -> Array:
    """Short distances have a bucket each, and longer ones share by their logarithm."""
    count = encoder.buckets if causal else encoder.buckets // 2
    exact = count // 2
    far = np.arange(exact, encoder.max_distance + 1, dtype=np.float32)
    shared = np.log(far / exact) / math.log(encoder.max_distance / exact) * (count - exact)
    buckets = jnp.array([*range(exact), *np.minimum(exact + shared.astype(int), count - 1)])
    ahead = (keys - queries)[:, 0]
    bucket = buckets[jnp.minimum(jnp.abs(ahead), encoder.max_distance)] + (0 if causal else count * (ahead > 0))
    # A product, because a gather's gradient is a slow scatter.
    chosen = jax.nn.one_hot(bucket, encoder.buckets)
    return jnp.einsum("btsn,nh->bhts", chosen, table.astype(jnp.float32), precision="highest")
