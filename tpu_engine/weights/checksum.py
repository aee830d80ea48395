"""Checksums of arrays on their devices. They are the same on any mesh."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tpu_engine.models.offloaded import is_on_host, on_devices

LEAF_SPACING = 0x9E3779B9  # It is odd and has no pattern, so that two arrays' positions do not line up.


class Summary(NamedTuple):
    """One pass over a tree of arrays gives its checksum, and tells whether every value is finite."""

    checksum: int
    is_finite: bool


def checksum(tree: Any) -> int:
    """Compute a 32-bit checksum of a tree of arrays, which changes if any value changes or moves."""
    return summarize(tree).checksum


def summarize(tree: Any) -> Summary:
    """Summarize a tree an array at a time, so that a weight and its moments share one small program."""
    found = []
    for number, leaf in enumerate(jax.tree.leaves(tree), 1):
        found.append(sum_of_hashes(on_devices(leaf), np.uint32(number * LEAF_SPACING % 2**32)))
        if is_on_host(leaf):
            jax.block_until_ready(found[-1])  # The devices have room for only one such array.
    found = jax.device_get(found)
    return Summary(sum(int(total) for total, _ in found) % 2**32, all(is_finite for _, is_finite in found))


def plain_sum(tree: Any) -> int:
    """Compute the checksum that checkpoints of format 1 have. It does not notice values that change places."""
    return int(np.asarray(_sum_of_bits(tree)))


@jax.jit
def sum_of_hashes(leaf: Array, first_position: Array) -> tuple[Array, Array]:
    """Hash each value with its position, and return the sum of the hashes and whether every value is finite.

    One reduction gives both. For a sum alone, XLA's CPU back end would first write the hashes out.
    """
    hashes = _scramble(_bits(leaf) ^ _scramble(_flat_index(leaf.shape) + first_position))
    starts = (np.uint32(0), np.True_)
    return jax.lax.reduce(
        (hashes, jnp.isfinite(leaf)), starts, lambda a, b: (a[0] + b[0], a[1] & b[1]), range(leaf.ndim)
    )


@jax.jit
def _sum_of_bits(tree: Any) -> Array:
    total = jnp.uint32(0)
    for number, leaf in enumerate(jax.tree.leaves(tree)):
        total += _bits(leaf).sum() * jnp.uint32(2 * number + 1)
    return total


def _bits(x: Array) -> Array:
    return jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}").astype(jnp.uint32)


def _flat_index(shape: tuple[int, ...]) -> Array:
    """Compute each element's position in row-major order. Flattening the array itself would gather its shards."""
    index = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        index = index * np.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    return index


def _scramble(x: Array) -> Array:
    """Mix 32 bits one-to-one, with MurmurHash3's constants. Unmixed, an even number of sign flips would cancel."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
