"""A dropout mask follows each token through any packing, prompt sharing or sharding.

A mask is a hash of the step's key, the token's id and position, and the place in the model.
"""

import zlib

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def token_seeds(key: Array | None, ids: Array, positions: Array) -> Array | None:
    """Return a dropout seed for each token. Outside training there is no key, and the result is None."""
    return None if key is None else fold(fold(jax.random.bits(key, dtype=jnp.uint32), ids), positions)


def fold(seeds: Array, value: ArrayLike) -> Array:
    """Return new seeds that depend on `value` too."""
    return _mix(seeds ^ _mix(jnp.asarray(value).astype(jnp.uint32) + jnp.uint32(0x9E3779B9)))


def dropout(x: Array, rate: float, seeds: Array | None, site: str) -> Array:
    """Apply dropout to x, [batch, length, features], by each token's seed. `site` names the place in the model."""
    if seeds is None or not rate:
        return x
    seeds = fold(seeds, jnp.uint32(zlib.crc32(site.encode())))
    return drop(x, rate, fold(seeds[..., None], jnp.arange(x.shape[-1])))


def drop(x: Array, rate: float, hashes: Array) -> Array:
    """Zero the values whose hashes fall in the lowest `rate` of their range, and scale up the others."""
    return jnp.where(hashes < jnp.uint32(int(rate * 2**32)), 0, x / (1 - rate))


def _mix(x: Array) -> Array:
    """Apply MurmurHash3's finalizer, after which every input bit has reached every output bit."""
    x = (x ^ x >> 16) * jnp.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * jnp.uint32(0xC2B2AE35)
    return x ^ x >> 16
