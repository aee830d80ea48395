"""Dropout whose mask follows each token through any packing, sharing or sharding.

A mask is a hash of the step's key, the token's id and position, and the place in the model.
"""

import zlib

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def token_seeds(key: Array | None, ids: Array, positions: Array) -> Array | None:
    """A seed for each token, or None without a key, which is outside training."""
    return None if key is None else fold(fold(jax.random.bits(key, dtype=jnp.uint32), ids), positions)


def fold(seeds: Array, value: ArrayLike) -> Array:
    """New seeds that depend on `value` too."""
    return _mix(seeds ^ _mix(jnp.asarray(value).astype(jnp.uint32) + jnp.uint32(0x9E3779B9)))


def dropout(x: Array, rate: float, seeds: Array | None, site: str) -> Array:
    """Dropout of x, [batch, length, features], with a seed for each token. `site` names the place in the model."""
    if seeds is None or not rate:
        return x
    seeds = fold(seeds, jnp.uint32(zlib.crc32(site.encode())))
    return drop(x, rate, fold(seeds[..., None], jnp.arange(x.shape[-1])))


def drop(x: Array, rate: float, hashes: Array) -> Array:
    """Dropout with a hash for each value."""
    return jnp.where(hashes < jnp.uint32(int(rate * 2**32)), 0, x / (1 - rate))


def _mix(x: Array) -> Array:
    """MurmurHash3's last step: every input bit reaches every output bit."""
    x = (x ^ x >> 16) * jnp.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * jnp.uint32(0xC2B2AE35)
    return x ^ x >> 16
