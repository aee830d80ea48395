"""Attention learns where tokens are from rotations of q and k, or from biases on its scores."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tpu_engine.models.inputs import Tokens
from tpu_engine.models.spec.architecture import EncoderSettings
from tpu_engine.models.spec.rope import Alibi, Rope


class RopeTable(NamedTuple):
    """This table holds the rotation of each token. Both arrays are [batch, length, 1, pairs]."""

    cos: Array
    sin: Array


def rope_table(rope: Rope, positions: Array) -> RopeTable:
    """Compute the rotations for `positions`, which is [batch, length, 1] or has one position for each pair."""
    angles = positions[:, :, None] * jnp.array(rope.frequencies, jnp.float32)
    return RopeTable(jnp.cos(angles) * rope.amplitude, jnp.sin(angles) * rope.amplitude)


def rotate(x: Array, table: RopeTable, rope: Rope) -> Array:
    """Apply RoPE. However the pairs lie they come out as two halves, alike in queries and keys, so no score changes."""
    cos, sin = table
    rotated = 2 * cos.shape[-1]
    if rope.interleaved:
        first = x[..., :rotated:2]
        second = x[..., 1:rotated:2]
    elif rope.parts > 1:
        halves = jnp.split(x[..., :rotated], 2 * rope.parts, axis=-1)
        first = jnp.concatenate(halves[::2], axis=-1)
        second = jnp.concatenate(halves[1::2], axis=-1)
    else:
        first, second = jnp.split(x[..., :rotated], 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, x[..., rotated:]], axis=-1)


def count_within(values: Array, positions: Array) -> Array:
    """Return a running sum along each row that starts again with each example. The rows must have no branches."""
    sums = values.cumsum(1)
    example_starts = jnp.arange(values.shape[1]) - positions
    return sums - jnp.take_along_axis(sums - values, example_starts, axis=1)


def sum_before(values: Array, tokens: Tokens) -> Array:
    """Sum, for each token, the values of the earlier tokens that it sees: its prompt's, and its own answer's."""
    begins = jnp.diff(tokens.segments, prepend=-1) != 0
    if tokens.branches is None:
        return _sum_since(values, begins)
    numbers = tokens.branches.numbers
    in_prompt = _sum_since(jnp.where(numbers == 0, values, 0), begins)
    return in_prompt + _sum_since(jnp.where(numbers == 0, 0, values), begins | (jnp.diff(numbers, prepend=-1) != 0))


def _sum_since(values: Array, begins: Array) -> Array:
    """Sum the values before each token, from the last one that `begins` marks. No value is negative."""
    before = values.cumsum(1) - values
    return before - jax.lax.cummax(jnp.where(begins, before, 0), axis=1)


def alibi_bias(alibi: Alibi, head_dim: int, queries: Array, keys: Array) -> Array:
    """Return ALiBi's bias on the scores, from positions [batch, 1, queries, 1] and [batch, 1, 1, keys]."""
    slopes = jnp.array(alibi.slopes, jnp.float32)[:, None, None]
    if not alibi.rounded:
        return slopes * (keys - queries)
    return _rounded(_rounded(slopes) * _rounded(keys.astype(jnp.float32))) * head_dim**-0.5


def _rounded(x: Array) -> Array:
    return jax.lax.reduce_precision(x, 8, 7)  # The compiler would skip a cast to bfloat16 and back.


def bucket_bias(encoder: EncoderSettings, table: Array, queries: Array, keys: Array, causal: bool) -> Array:
    """Return T5's learned bias on the scores.

    Short distances have a bucket each, and longer ones share by their logarithm.
    """
    count = encoder.buckets if causal else encoder.buckets // 2
    exact = count // 2
    far = np.arange(exact, encoder.max_distance + 1, dtype=np.float32)
    shared = np.log(far / exact) / math.log(encoder.max_distance / exact) * (count - exact)
    bucket_of_distance = jnp.array([*range(exact), *np.minimum(exact + shared.astype(int), count - 1)])
    ahead = (keys - queries)[:, 0]
    bucket = bucket_of_distance[jnp.minimum(jnp.abs(ahead), encoder.max_distance)]
    if not causal:  # Keys after the query have the second half of the buckets.
        bucket = jnp.where(ahead > 0, bucket + count, bucket)
    # This is a product, because a gather's gradient is a slow scatter.
    one_hot = jax.nn.one_hot(bucket, encoder.buckets)
    return jnp.einsum("btsn,nh->bhts", one_hot, table.astype(jnp.float32), precision="highest")
