"""Attention within each example of a packed row, by any of five kernels that give the same result."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from tpu_engine.hardware.specs import generation
from tpu_engine.models import cpu
from tpu_engine.models.dropout import drop, fold
from tpu_engine.models.modules import soft_cap
from tpu_engine.sharding import constrain, platform, sharding, shards

SPLASH_TILE = 128
QUERIES_A_BLOCK = 256


class Tokens(NamedTuple):
    """The decoder's input; each is [batch, length]."""

    ids: Array
    positions: Array
    segments: Array  # A number for each example of the row; 0 is padding.
    branches: "Branches | None" = None
    images: "Images | None" = None
    sides: tuple[Array, Array] | None = None  # With an encoder: where its tokens are, and the decoder's; -1 is padding.


class Branches(NamedTuple):
    """Examples that hold a prompt once and several answers to it. An answer sees the prompt and itself."""

    numbers: Array  # 0 in a prompt, then 1, 2, ... for its answers.
    answers: int
    span: int  # At most this many tokens of a row are in a prompt or have any one number.


class Images(NamedTuple):
    """What a row's image tokens stand for, in their order."""

    patches: Array  # [batch, image tokens, patches a token, values]
    places: Array  # [batch, image tokens, 3]: the image's number (0 is padding), and the token's row and column in it.


class Rules(NamedTuple):
    """How a layer's attention differs from the plain causal kind. `kernels.py` says which kernel can do what."""

    causal: bool = True
    keys: Tokens | None = None  # The keys' positions and segments, if they are not the queries'.
    window: int | None = None
    full: Array | None = None  # Whether this layer ignores the window, where layers differ.
    cap: float | None = None
    bias: Callable[[Array, Array], Array] | None = None  # Query and key positions to [batch, heads, queries, keys].
    dropout: float = 0.0
    seeds: Array | None = None
    key_seeds: Array | None = None  # If they are not the queries'.


PLAIN = Rules()


def attend(q: Array, k: Array, v: Array, tokens: Tokens, kernel: str, mesh: Mesh, rules: Rules = PLAIN) -> Array:
    """q is [batch, length, heads, dim] and already scaled; k and v may have fewer heads."""
    if rules.window and rules.window >= k.shape[1]:
        rules = rules._replace(window=None)
    if kernel in ("splash", "cudnn"):
        fused = partial(_splash, mesh=mesh, cap=rules.cap) if kernel == "splash" else _cudnn

        def within(window: int | None) -> Array:
            return _on_each_device(partial(fused, causal=rules.causal, window=window), q, k, v, tokens, mesh)

        if rules.window and rules.full is not None:  # A kernel's window is compiled in.
            return jax.lax.cond(rules.full, partial(within, None), partial(within, rules.window))
        return within(rules.window)
    if kernel == "sdpa":
        visible, bias = _mask_and_bias(tokens, rules, lambda x: x)
        return jax.nn.dot_product_attention(q, k, v, bias=bias, mask=visible, scale=1.0)
    if kernel == "blockwise":
        return _blockwise(q, k, v, tokens, rules, mesh)
    k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
    is_plain = rules.causal and not (rules.keys or rules.cap or rules.bias or rules.dropout)
    if is_plain and platform(mesh) == "cpu" and shards(mesh, "length") == 1:
        visible, _ = _mask_and_bias(tokens, rules, lambda x: x)
        return _ungrouped(cpu.causal_attention(_grouped(q, k), k, v, visible))
    return vanilla(q, k, v, tokens, rules)


def _grouped(q: Array, k: Array) -> Array:
    """[batch, kv heads, queries of each, length, dim]."""
    return q.reshape(*q.shape[:2], k.shape[1], -1, q.shape[3]).transpose(0, 2, 3, 1, 4)


def _ungrouped(out: Array) -> Array:
    return out.transpose(0, 3, 1, 2, 4).reshape(len(out), out.shape[3], -1, out.shape[4])


def vanilla(
    q: Array, k: Array, v: Array, tokens: Tokens, rules: Rules, part: Callable[[Array], Array] = lambda x: x
) -> Array:
    """k and v are [batch, kv heads, keys, dim], as the cache holds them. `part` picks the queries that q holds."""
    heads, grouped = q.shape[2], _grouped(q, k)
    groups = grouped.shape[1:3]
    scores = soft_cap(jnp.einsum("bkgtd,bksd->bkgts", grouped, k, preferred_element_type=jnp.float32), rules.cap)
    visible, bias = _mask_and_bias(tokens, rules, part)
    if bias is not None:
        scores += bias.reshape(len(bias), *groups, *bias.shape[2:])
    weights = jax.nn.softmax(jnp.where(visible[:, None], scores, -1e30)).astype(v.dtype)
    if rules.dropout and rules.seeds is not None:
        by_head = fold(part(rules.seeds)[:, None, None, :, None], jnp.arange(heads).reshape(*groups, 1, 1))
        of_keys = rules.seeds if rules.key_seeds is None else rules.key_seeds
        weights = drop(weights, rules.dropout, fold(by_head, of_keys[:, None, None, None]))
    return _ungrouped(jnp.einsum("bkgts,bksd->bkgtd", weights, v))


def _mask_and_bias(tokens: Tokens, rules: Rules, part: Callable[[Array], Array]) -> tuple[Array, Array | None]:
    """By positions, not by places in the row, so that an answer is as near its prompt as if it stood alone."""

    def paired(of_queries: Array, of_keys: Array) -> tuple[Array, Array]:
        return part(of_queries)[:, None, :, None], of_keys[:, None, None, :]

    keys = rules.keys or tokens
    here, there = paired(tokens.positions, keys.positions)
    visible = jnp.equal(*paired(tokens.segments, keys.segments))
    if rules.causal:
        visible &= there <= here
    if rules.window:
        near = jnp.abs(here - there) < rules.window
        visible &= near if rules.full is None else near | rules.full
    if tokens.branches and keys.branches:
        mine, theirs = paired(tokens.branches.numbers, keys.branches.numbers)
        visible &= (theirs == 0) | (mine == theirs)
    return visible, rules.bias(here, there) if rules.bias else None


def _blockwise(q: Array, k: Array, v: Array, tokens: Tokens, rules: Rules, mesh: Mesh) -> Array:
    """A block of queries at a time, and again for the gradient: memory grows with the length, not its square."""
    q, k, v = (constrain(x, mesh, "batch", None, "kernel_heads") for x in (q, k, v))
    k, v, length = k.swapaxes(1, 2), v.swapaxes(1, 2), q.shape[1]
    count = math.ceil(length / QUERIES_A_BLOCK)
    size = math.ceil(length / count)

    def block(index: Array) -> Array:
        def part(x: Array) -> Array:
            padded = jnp.pad(x, [(0, 0), (0, count * size - length)] + [(0, 0)] * (x.ndim - 2))
            return jax.lax.dynamic_slice_in_dim(padded, index * size, size, axis=1)

        return vanilla(part(q), k, v, tokens, rules, part)

    # Tied to k, or JAX would see that every layer has the same masks and biases, and compute them all beforehand.
    indices = jax.lax.optimization_barrier((jnp.arange(count), jax.lax.stop_gradient(k)))[0]
    blocks = jax.lax.map(jax.checkpoint(block, prevent_cse=False), indices)
    out = blocks.swapaxes(0, 1).reshape(len(q), -1, *q.shape[2:])[:, :length]
    return constrain(out, mesh, "batch", "length", "heads", None)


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


def _cudnn(q: Array, k: Array, v: Array, segments: Array, causal: bool, window: int | None) -> Array:
    visible = segments[:, None, :, None] == segments[:, None, None, :]
    if window:
        places = jnp.arange(q.shape[1])
        visible &= jnp.abs(places[:, None] - places) < window
    return jax.nn.dot_product_attention(q, k, v, mask=visible, is_causal=causal, scale=1.0, implementation="cudnn")


def _splash(
    q: Array, k: Array, v: Array, segments: Array, causal: bool, window: int | None, cap: float | None, mesh: Mesh
) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, _ = q.shape
    block = math.gcd(length, generation(mesh).splash_block)
    inner = min(block, 512)  # Keys that are multiplied at once.
    mask: splash.Mask = (splash.CausalMask if causal else splash.FullMask)((length, length))
    if window:
        mask = splash.LocalMask((length, length), (window - 1, 0 if causal else window - 1), 0)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(block, block, inner, block, block, inner, block, block),
        attn_logits_soft_cap=cap,
        interpret=platform(mesh) != "tpu",
    )
    by_row = jax.vmap(lambda q, k, v, ids: kernel(q, k, v, splash.SegmentIds(ids, ids)))
    return by_row(q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2), segments).swapaxes(1, 2)
