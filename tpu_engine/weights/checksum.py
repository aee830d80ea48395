"""Checksums of arrays on their devices. They are the same on any mesh."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tpu_engine.models.offloaded import is_on_host, on_devices

LEAF_SPACING = 0x9E3779B9  # An odd number with no pattern, so that two arrays' places do not line up.


def checksum(tree: Any) -> int:
    """A 32-bit sum that changes if any value changes or moves."""
    leaves = dict(enumerate(jax.tree.leaves(tree), 1))
    total = int(np.asarray(sum_of_hashes({number: x for number, x in leaves.items() if not is_on_host(x)})))
    for number, x in leaves.items():
        if is_on_host(x):
            total += int(np.asarray(sum_of_hashes({number: on_devices(x)})))
    return total % 2**32


def plain_sum(tree: Any) -> int:
    """The checksum in checkpoints of format 1. It does not notice values that change places."""
    return int(np.asarray(_sum_of_bits(tree)))


@jax.jit
def sum_of_hashes(leaves: dict[int, Array]) -> Array:
    total = jnp.uint32(0)
    for number, leaf in leaves.items():
        places = _flat_index(leaf.shape) + np.uint32(number * LEAF_SPACING % 2**32)
        total += _fused_sum(_scramble(_bits(leaf) ^ _scramble(places)))
    return total


@jax.jit
def _sum_of_bits(tree: Any) -> Array:
    total = jnp.uint32(0)
    for number, leaf in enumerate(jax.tree.leaves(tree)):
        total += _bits(leaf).sum() * jnp.uint32(2 * number + 1)
    return total


def _fused_sum(x: Array) -> Array:
    """The sum, as one reduction of two halves. For a plain sum, XLA's CPU back end first writes all of `x` out."""
    halves = (x & np.uint32(0x0000FFFF), x & np.uint32(0xFFFF0000))
    zeros = (np.uint32(0), np.uint32(0))
    low, high = jax.lax.reduce(halves, zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), range(x.ndim))
    return low + high


def _bits(x: Array) -> Array:
    return jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}").astype(jnp.uint32)


def _flat_index(shape: tuple[int, ...]) -> Array:
    """Each element's place in row-major order. Flattening the array itself would gather its shards."""
    index = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        index = index * np.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    return index


def _scramble(x: Array) -> Array:
    """A one-to-one mix of 32 bits, with MurmurHash3's constants. Unmixed, an even number of sign flips would cancel."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
