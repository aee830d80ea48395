"""Attention writes and reads its cache entry here. The arrays are [layers, batch, kv heads, slots, head_dim]."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from tpu_engine.hardware.sharding import constrain, platform
from tpu_engine.models.inputs import AttentionOptions, CacheEntry, Tokens
from tpu_engine.models.kernels.attention import group_heads, masked_scores, share_beside_sinks, ungroup_heads, vanilla

SLOTS_PER_READ = {"cpu": 64, "gpu": 256, "tpu": 256}  # What a CPU reads at once should fit in its cache.


def slot_count(entry: CacheEntry) -> int:
    return entry["k"].shape[3]


def every_slot(count: int) -> Tokens:
    """Describe the cache's slots as keys, for all rows at once. Causality hides those that are not yet written."""
    slots = jnp.arange(count)[None]
    return Tokens(slots, slots, jnp.ones_like(slots))


def write(entry: CacheEntry, layer: Array, tokens: Tokens, k: Array, v: Array, mesh: Mesh) -> CacheEntry:
    """Write k and v, [batch, length, kv heads, head_dim], into the slots of their positions. Padding is not written."""
    slots = jnp.where(tokens.segments > 0, tokens.positions, slot_count(entry))
    new = {"k": k, "v": v}
    if "k_scales" in entry:
        new["k"], new["k_scales"] = _to_int8(k)
        new["v"], new["v_scales"] = _to_int8(v)
    where = (layer, jnp.arange(len(k))[:, None], slice(None), slots)  # A `vmap` over the rows would copy the cache.
    return {name: entry[name].at[where].set(_split_by_heads(x, mesh)) for name, x in new.items()}


def _split_by_heads(x: Array, mesh: Mesh) -> Array:
    """Keep the cache's split by rows from spreading to the projections, whose weights would then be gathered."""
    return constrain(x, mesh, "batch", None, "heads")


def attend_to_cache(
    q: Array, entry: CacheEntry, layer: Array, tokens: Tokens, options: AttentionOptions, mesh: Mesh
) -> Array:
    """Attend from each row's new tokens. A long cache is read only as far as the longest row has filled it."""
    _, _, kv_heads, slots, _ = entry["k"].shape

    def beside_cache(x: Array) -> Array:
        return ungroup_heads(constrain(group_heads(x, kv_heads), mesh, "rows", "heads", "query_heads"))

    q = beside_cache(_split_by_heads(q, mesh))
    block = SLOTS_PER_READ[platform(mesh)]
    if options.keys is None and slots > block:
        out = _attend_to_filled(q, entry, layer, tokens, options, block)
    else:
        k, v = _read(entry, layer, 0, slots, q.dtype, options)
        out = vanilla(q, k, v, tokens, options._replace(keys=options.keys or every_slot(slots)))
    return _split_by_heads(beside_cache(out), mesh)


class _Softmax(NamedTuple):
    """This is the running state of an online softmax over the keys so far."""

    highest: Array  # This is the highest score.
    total: Array  # This is the sum of exp(score - highest).
    values: Array  # This is the sum of the values, weighted likewise.


def _attend_to_filled(
    q: Array, entry: CacheEntry, layer: Array, tokens: Tokens, options: AttentionOptions, block: int
) -> Array:
    slots = slot_count(entry)

    def add_block(index: Array, so_far: _Softmax) -> _Softmax:
        start = jnp.minimum(index * block, slots - block)  # The last block overlaps the one before.
        places = start + jnp.arange(block)[None]
        is_new = places >= index * block
        k, v = _read(entry, layer, start, block, q.dtype, options)
        keys = Tokens(places, places, is_new.astype(jnp.int32))
        scores = masked_scores(q, k, tokens, options._replace(keys=keys))
        highest = jnp.maximum(so_far.highest, scores.max(-1, keepdims=True))
        kept = jnp.exp(so_far.highest - highest)
        weights = jnp.exp(scores - highest)
        values = jnp.einsum("bkgts,bksd->bkgtd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
        return _Softmax(highest, kept * so_far.total + weights.sum(-1, keepdims=True), kept * so_far.values + values)

    _, _, kv_heads, _, value_dim = entry["v"].shape
    zeros = jnp.zeros_like(group_heads(q[..., :value_dim], kv_heads), jnp.float32)
    nothing = _Softmax(highest=zeros[..., :1] - jnp.inf, total=zeros[..., :1], values=zeros)
    blocks = jnp.minimum(tokens.positions.max(), slots - 1) // block + 1
    whole = jax.lax.fori_loop(0, blocks, add_block, nothing)
    out = whole.values / whole.total
    if options.sinks is not None:
        out *= share_beside_sinks(whole.highest + jnp.log(whole.total), options.sinks)
    return ungroup_heads(out.astype(q.dtype))


def _to_int8(x: Array) -> tuple[Array, Array]:
    """Return the values rounded to int8, and a scale for each vector."""
    scales = jnp.maximum(jnp.abs(x).max(-1, keepdims=True).astype(jnp.float32), 1e-8) / 127
    return jnp.round(x / scales).astype(jnp.int8), scales


def _read(
    entry: CacheEntry, layer: Array, start: ArrayLike, count: int, dtype: DTypeLike, options: AttentionOptions
) -> tuple[Array, Array]:
    """Read the keys and values in `count` of one layer's slots from `start`, and undo any quantization."""

    def part(x: Array) -> Array:
        _, rows, heads, _, width = x.shape
        return jax.lax.dynamic_slice(x, (layer, 0, 0, start, 0), (1, rows, heads, count, width))[0]

    k = part(entry["k"])
    v = part(entry["v"])
    if "k_scales" in entry:
        k = (k * part(entry["k_scales"])).astype(dtype)
        v = (v * part(entry["v_scales"])).astype(dtype)
    return (jnp.concatenate([k, v], axis=-1) if options.keys_end_in_values else k), v
