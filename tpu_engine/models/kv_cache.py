"""Writing and reading attention's entry in the cache. Its arrays are [layers, batch, kv heads, slots, head_dim]."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from tpu_engine.models.attention_kernels import vanilla
from tpu_engine.models.cache import CacheEntry
from tpu_engine.models.inputs import AttentionOptions, Tokens


def slot_count(entry: CacheEntry) -> int:
    return entry["k"].shape[3]


def every_slot(count: int) -> Tokens:
    """The slots as keys, for all rows at once. Causality hides those that are not yet written."""
    slots = jnp.arange(count)[None]
    return Tokens(slots, slots, jnp.ones_like(slots))


def write(entry: CacheEntry, layer: Array, slots: Array, k: Array, v: Array) -> CacheEntry:
    """The entry with k and v, [batch, length, kv heads, head_dim], in `slots`. A slot past the last takes nothing."""
    where = (layer, jnp.arange(len(k))[:, None], slice(None), slots)
    new = {"k": k, "v": v}
    if "k_scales" in entry:
        new["k"], new["k_scales"] = _to_int8(k)
        new["v"], new["v_scales"] = _to_int8(v)
    return {name: entry[name].at[where].set(x) for name, x in new.items()}


def attend_to_cache(q: Array, entry: CacheEntry, layer: Array, tokens: Tokens, options: AttentionOptions) -> Array:
    if options.keys is None:
        options = options._replace(keys=every_slot(slot_count(entry)))
    return vanilla(q, _read(entry, "k", layer, q.dtype), _read(entry, "v", layer, q.dtype), tokens, options)


def _to_int8(x: Array) -> tuple[Array, Array]:
    """Rounded values, and a scale for each vector."""
    scales = jnp.maximum(jnp.abs(x).max(-1, keepdims=True).astype(jnp.float32), 1e-8) / 127
    return jnp.round(x / scales).astype(jnp.int8), scales


def _read(entry: CacheEntry, name: str, layer: Array, dtype: DTypeLike) -> Array:
    if f"{name}_scales" in entry:
        return (entry[name][layer] * entry[f"{name}_scales"][layer]).astype(dtype)
    return entry[name][layer]
