"""Splash is the TPU's fused attention kernel. Here it is told for each row which of its blocks hold work."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import jax
import jax.numpy as jnp
from jax import Array

from tpu_engine.hardware.sharding import chip_of, platform, round_up
from tpu_engine.models.inputs import ModuleSettings

if TYPE_CHECKING:
    from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_kernel import SplashAttentionKernel
    from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo

SPLASH_TILE = 128
SMALL_BLOCK = 512
AHEAD_BITS = 11  # An image has fewer than 2,048 tokens that see each other, and a row fewer than a million.
SHORT_EXAMPLE = 1024
"""Among packed examples under this many tokens, a large block would mostly pair tokens that do not see each other."""
VMEM_FOR_BUFFERS = 2 / 3
"""The rest of a kernel's VMEM is for the compiler's temporaries, which have been seen to add 0.41 of the buffers."""


def largest_block(setup: ModuleSettings) -> int:
    return min(SMALL_BLOCK if setup.short_examples else chip_of(setup.mesh).splash_block, setup.block_limit)


def block_size(setup: ModuleSettings, length: int, head_dim: int, itemsize: int) -> int:
    """Return how many queries and keys the kernel takes at once: the most that suit the rows and fit the VMEM."""
    block = min(largest_block(setup), max(SPLASH_TILE, 1 << (length - 1).bit_length()))
    room = VMEM_FOR_BUFFERS * chip_of(setup.mesh).scoped_vmem_mib * 2**20
    while block > SPLASH_TILE and buffer_bytes(block, head_dim, itemsize) > room:
        block //= 2
    return block


def buffer_bytes(block: int, head_dim: int, itemsize: int) -> int:
    """Count the VMEM that the buffers of the forward kernel take, or those of the keys' gradient if that is more.

    Every block that a kernel reads or writes is held twice, so that the next can be fetched meanwhile.
    """
    width = round_up(head_dim, SPLASH_TILE)
    lanes = 4 * SPLASH_TILE  # A number for each token, such as its segment or its largest score, fills so many bytes.
    forward = width * (2 * 4 * itemsize + 4) + 8.25 * lanes  # It has q, k, v and the result, and one float32 sum.
    backward = width * (2 * 6 * itemsize + 2 * 4) + 2.5 * lanes  # It has q, k, v and three gradients, and two sums.
    return int(block * max(forward, backward))


def splash_attention(
    q: Array,
    k: Array,
    v: Array,
    segments: Array,
    ahead: Array | None,
    causal: bool,
    window: int | None,
    cap: float | None,
    setup: ModuleSettings,
    most_ahead: int = 0,
    sinks: Array | None = None,
) -> Array:
    """Attend within segments, on one device. q is [batch, length, heads, dim]. Padding, segment 0, gives zeros."""
    from jax.experimental.pallas.ops.tpu.splash_attention import SegmentIds

    _, length, heads, head_dim = q.shape
    block = block_size(setup, length, head_dim, q.dtype.itemsize)
    padded_length = round_up(length, block)
    interpret = platform(setup.mesh) != "tpu"
    kernel = make_kernel(padded_length, heads, block, causal, window, cap, interpret, most_ahead)

    def padded(x: Array) -> Array:
        return jnp.pad(x, [(0, 0), (0, padded_length - length)] + [(0, 0)] * (x.ndim - 2))

    def one_row(q: Array, k: Array, v: Array, ids: Array, own_ahead: Array | None) -> Array:
        own_kernel = for_row(kernel, ids, block, own_ahead)
        if own_ahead is not None:
            own_kernel = _seeing_ahead(own_kernel, own_ahead, window)
        out = own_kernel(q.swapaxes(0, 1), k.swapaxes(0, 1), v.swapaxes(0, 1), SegmentIds(ids, ids), sinks)
        return cast(Array, out).swapaxes(0, 1)

    out = jax.vmap(one_row)(*jax.tree.map(padded, (q, k, v, segments, ahead)))[:, :length]
    return jnp.where(segments[..., None, None] > 0, out, 0)  # A block that was skipped throughout divides by zero.


def make_kernel(
    length: int,
    heads: int,
    block: int,
    causal: bool,
    window: int | None,
    cap: float | None,
    interpret: bool,
    most_ahead: int = 0,
) -> "SplashAttentionKernel":
    """Build the kernel for any row of this length: it skips only what causality and the window rule out."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    inner = min(block, SMALL_BLOCK)  # This many keys are multiplied at once.
    mask: splash.Mask
    if most_ahead:
        mask = splash.LocalMask((length, length), (window - 1 if window else None, most_ahead), 0)
    elif window:
        mask = splash.LocalMask((length, length), (window - 1, 0 if causal else window - 1), 0)
    elif causal:
        mask = splash.CausalMask((length, length))
    else:
        mask = splash.FullMask((length, length))
    return splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(block, block, inner, block, block, inner, block, block),
        attn_logits_soft_cap=cap,
        interpret=interpret,
    )


def for_row(
    kernel: "SplashAttentionKernel", segments: Array, block: int, ahead: Array | None = None
) -> "SplashAttentionKernel":
    """Return a copy of the kernel that also skips the blocks in which no example of this row meets itself."""
    meets = _blocks_that_meet(segments, block)  # [query blocks, key blocks]
    if ahead is not None:
        last_seen = (jnp.arange(len(ahead)) + ahead).reshape(-1, block).max(-1)
        meets &= jnp.arange(len(meets)) <= last_seen[:, None] // block
    forward = _skipping(kernel.fwd_mask_info, meets, inner_axis=2)
    assert kernel.dq_mask_info and kernel.dkv_mask_info
    for_queries = _skipping(kernel.dq_mask_info, meets, inner_axis=2)
    for_keys = _skipping(kernel.dkv_mask_info, meets.T, inner_axis=1)
    return type(kernel)(forward, for_queries, for_keys, **kernel.kwargs)


def _seeing_ahead(kernel: "SplashAttentionKernel", ahead: Array, window: int | None) -> "SplashAttentionKernel":
    """Return a copy of the kernel in which each query also sees the keys that `ahead` counts.

    The kernel computes its mask from one number for each query, which here holds both the index and that count.
    """
    queries: Any = (jnp.arange(len(ahead)) << AHEAD_BITS) + ahead
    tables = (kernel.fwd_mask_info, kernel.dq_mask_info, kernel.dkv_mask_info)
    changed: Any = [table and table._replace(q_sequence=queries) for table in tables]
    settings: dict[str, Any] = kernel.kwargs | {"mask_function": _MaskWithAhead(window)}
    return type(kernel)(*changed, **settings)


@dataclass(frozen=True)
class _MaskWithAhead:
    window: int | None

    def __call__(self, queries: Array, keys: Array) -> Array:
        index = queries >> AHEAD_BITS
        visible = keys <= index + (queries & (2**AHEAD_BITS - 1))
        return visible & (index - keys < self.window) if self.window else visible


def _blocks_that_meet(segments: Array, block: int) -> Array:
    """Tell for each pair of blocks whether their ranges of examples overlap. A block of padding meets none."""
    blocks = segments.reshape(-1, block)
    first = jnp.where(blocks > 0, blocks, jnp.iinfo(blocks.dtype).max).min(-1)
    last = blocks.max(-1)
    return (first[:, None] <= last) & (first <= last[:, None])


def _skipping(info: "MaskInfo", meets: Array, inner_axis: int) -> "MaskInfo":
    """Turn off the steps that hold no work in the kernel's table, which is [1, query steps, key steps].

    The kernel stays on one block of the outer axis while it steps along `inner_axis`. There, `data_next` names the
    block that each step fetches, since a window's table leaves out the blocks beyond its reach.
    """
    if info.block_mask is None or info.data_next is None:  # Without causality or a window, every step runs.
        shape = (1, *meets.shape)
        every_block = jax.lax.broadcasted_iota(jnp.int32, shape, inner_axis)
        info = info._replace(block_mask=jnp.ones(shape, jnp.int32), data_next=every_block)
    assert info.block_mask is not None and info.data_next is not None
    outer = jax.lax.broadcasted_iota(jnp.int32, info.block_mask.shape, 3 - inner_axis)
    inner = jnp.asarray(info.data_next, jnp.int32)
    runs = (info.block_mask > 0) & meets[outer, inner]
    # A skipped step names the block that a running step needs next, or had last: then nothing is fetched for it.
    first = jnp.where(runs, inner, len(meets) - 1).min(inner_axis, keepdims=True)
    last = jnp.where(runs, inner, 0).max(inner_axis, keepdims=True)
    has_begun = runs.cumsum(inner_axis) > 0
    fetched = jnp.where(runs, inner, jnp.where(has_begun, last, first))
    return info._replace(
        block_mask=jnp.where(runs, info.block_mask, 0).astype(info.block_mask.dtype),
        data_next=fetched.astype(info.data_next.dtype),
    )
