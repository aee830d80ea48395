"""Causal attention within each example of a packed row, by any of four kernels that give the same result."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from tpu_engine.sharding import constrain, platform, sharding

SPLASH_TILE = 128


class Tokens(NamedTuple):
    """The decoder's input; each is [batch, length]."""

    ids: Array
    positions: Array
    segments: Array  # A number for each example of the row; 0 is padding.
    branches: "Branches | None" = None


class Branches(NamedTuple):
    """Examples that hold a prompt once and several answers to it. An answer sees the prompt and itself."""

    numbers: Array  # 0 in a prompt, then 1, 2, ... for its answers.
    answers: int
    span: int  # At most this many tokens of a row are in a prompt or have any one number.


def attend(q: Array, k: Array, v: Array, tokens: Tokens, kernel: str, mesh: Mesh) -> Array:
    """q is [batch, length, heads, dim] and already scaled; k and v may have fewer heads."""
    if kernel == "splash":
        return _on_each_device(partial(_splash, interpret=platform(mesh) != "tpu"), q, k, v, tokens, mesh)
    if kernel == "cudnn":
        return _on_each_device(_cudnn, q, k, v, tokens, mesh)
    if kernel == "sdpa":
        return jax.nn.dot_product_attention(q, k, v, mask=_visible(tokens)[:, None], scale=1.0)
    return vanilla(q, k.swapaxes(1, 2), v.swapaxes(1, 2), _visible(tokens))


def vanilla(q: Array, k: Array, v: Array, visible: Array) -> Array:
    """k and v are [batch, kv heads, keys, dim], as the cache holds them; `visible` is [batch, queries, keys]."""
    batch, length, heads, dim = q.shape
    grouped = q.reshape(batch, length, k.shape[1], heads // k.shape[1], dim).transpose(0, 2, 3, 1, 4)
    scores = jnp.einsum("bkgtd,bksd->bkgts", grouped, k, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, -1e30)).astype(v.dtype)
    return jnp.einsum("bkgts,bksd->bkgtd", weights, v).transpose(0, 3, 1, 2, 4).reshape(q.shape)


def _visible(tokens: Tokens) -> Array:
    segments = tokens.segments
    visible = (segments[:, :, None] == segments[:, None, :]) & jnp.tri(segments.shape[1], dtype=bool)
    if tokens.branches:
        numbers = tokens.branches.numbers
        visible &= (numbers[:, None, :] == 0) | (numbers[:, :, None] == numbers[:, None, :])
    return visible


def _on_each_device(kernel: Callable[..., Array], q: Array, k: Array, v: Array, tokens: Tokens, mesh: Mesh) -> Array:
    """The compiler cannot split a fused kernel, so each device runs it on its own rows and heads."""
    axes = ("batch", None, "kernel_heads", None)
    spec = sharding(mesh, q.shape, axes).spec
    if sharding(mesh, k.shape, axes).spec != spec:
        k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    labels = [tokens.segments]
    if tokens.branches:
        labels.append(tokens.branches.numbers)
        kernel = partial(_answer_by_answer, kernel, tokens.branches.answers, tokens.branches.span)
    specs = (spec, spec, spec, *[sharding(mesh, tokens.segments.shape, axes).spec] * len(labels))
    result = jax.shard_map(kernel, mesh=mesh, in_specs=specs, out_specs=spec, check_vma=False)(q, k, v, *labels)
    return constrain(result, mesh, "batch", "length", "heads", None)


def _answer_by_answer(
    kernel: Callable[..., Array], count: int, span: int, q: Array, k: Array, v: Array, segments: Array, numbers: Array
) -> Array:
    """For a kernel that knows only segments: gather a plain row for each answer number, and scatter the results."""
    span = min(span + -span % SPLASH_TILE, segments.shape[1])
    kept = (segments[:, None] > 0) & ((numbers[:, None] == 0) | (numbers[:, None] == jnp.arange(1, count + 1)[:, None]))
    order, rows = jnp.argsort(~kept, stable=True)[..., :span], jnp.arange(len(q))[:, None]
    plain = jnp.take_along_axis(kept * segments[:, None], order, axis=-1)
    out = kernel(*(x.reshape(-1, *x.shape[2:]) for x in (*(x[rows[..., None], order] for x in (q, k, v)), plain)))
    copy = jnp.maximum(numbers - 1, 0)
    place = jnp.take_along_axis(kept.cumsum(-1) - 1, copy[:, None], axis=1)[:, 0]
    return out[rows * count + copy, place]


def _cudnn(q: Array, k: Array, v: Array, segments: Array) -> Array:
    same = segments[:, None, :, None] == segments[:, None, None, :]
    return jax.nn.dot_product_attention(q, k, v, mask=same, is_causal=True, scale=1.0, implementation="cudnn")


def _splash(q: Array, k: Array, v: Array, segments: Array, interpret: bool) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, _ = q.shape
    block = next(size for size in (512, 256, SPLASH_TILE) if length % size == 0)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask((length, length))] * heads),
        block_sizes=splash.BlockSizes(block, block, block, block, block, block, block, block),
        interpret=interpret,
    )
    by_row = jax.vmap(lambda q, k, v, ids: kernel(q, k, v, splash.SegmentIds(ids, ids)))
    return by_row(q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2), segments).swapaxes(1, 2)
