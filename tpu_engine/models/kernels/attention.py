"""Five kernels compute attention within each example of a packed row, and all give the same result."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from tpu_engine.hardware.sharding import constrain, platform, round_up, sharding, shards
from tpu_engine.models.dropout import drop, fold
from tpu_engine.models.inputs import CAUSAL, AttentionOptions, ModuleSettings, Tokens
from tpu_engine.models.kernels import cpu
from tpu_engine.models.kernels.splash import SPLASH_TILE, largest_block, splash_attention
from tpu_engine.models.modules import soft_cap

QUERIES_PER_BLOCK = 256
CUDNN_QUERIES = 1024

QuerySelector = Callable[[Array], Array]
"""A selector takes an array [batch, length, ...], and returns the part that belongs to some of the queries."""


def _all_queries(x: Array) -> Array:
    return x


def attend(
    q: Array, k: Array, v: Array, tokens: Tokens, setup: ModuleSettings, options: AttentionOptions = CAUSAL
) -> Array:
    """Compute attention by the setup's kernel.

    q is [batch, length, heads, dim] and scaled; k and v may have fewer heads.
    """
    kernel = setup.attention
    mesh = setup.mesh
    if options.window and options.window >= k.shape[1]:
        options = options._replace(window=None)
    if kernel == "splash":
        splash = partial(splash_attention, setup=setup, cap=options.soft_cap, most_ahead=options.most_ahead)
        return _fused(splash, q, k, v, tokens, options, mesh)
    if kernel == "cudnn":
        return _fused(partial(_cudnn, max_queries=_queries_at_once(setup)), q, k, v, tokens, options, mesh)
    if kernel == "sdpa":
        visible, bias = _mask_and_bias(tokens, options)
        return jax.nn.dot_product_attention(q, k, v, bias=bias, mask=visible, scale=1.0)
    if kernel == "blockwise":
        return _blockwise(q, k, v, tokens, options, setup)
    k = k.swapaxes(1, 2)
    v = v.swapaxes(1, 2)
    is_plain = options.causal and not (options.keys or options.soft_cap or options.bias or options.dropout)
    if (
        is_plain
        and options.sinks is None
        and options.ahead is None
        and platform(mesh) == "cpu"
        and shards(mesh, "length") == 1
    ):
        visible, _ = _mask_and_bias(tokens, options)
        return ungroup_heads(cpu.causal_attention(group_heads(q, k.shape[1]), k, v, visible))
    return vanilla(q, k, v, tokens, options)


def smaller_block(setup: ModuleSettings) -> int | None:
    """Return half of the kernel's block of queries, or None if it takes no blocks or no smaller ones."""
    if setup.attention in ("vanilla", "sdpa"):
        return None
    half = _queries_at_once(setup) // 2
    return half if half >= SPLASH_TILE else None


def _queries_at_once(setup: ModuleSettings) -> int:
    if setup.attention == "splash":
        return largest_block(setup)
    return min(CUDNN_QUERIES if setup.attention == "cudnn" else QUERIES_PER_BLOCK, setup.block_limit)


def group_heads(q: Array, kv_heads: int) -> Array:
    """Rearrange [batch, length, heads, dim] as [batch, kv heads, heads of each, length, dim]."""
    batch, length, _, dim = q.shape
    return q.reshape(batch, length, kv_heads, -1, dim).transpose(0, 2, 3, 1, 4)


def ungroup_heads(out: Array) -> Array:
    batch, _, _, length, dim = out.shape
    return out.transpose(0, 3, 1, 2, 4).reshape(batch, length, -1, dim)


def vanilla(
    q: Array, k: Array, v: Array, tokens: Tokens, options: AttentionOptions, select: QuerySelector = _all_queries
) -> Array:
    """Compute attention by its formula. k and v are [batch, kv heads, keys, dim], as the cache holds them."""
    scores = masked_scores(q, k, tokens, options, select)
    head_shape = scores.shape[1:3]
    weights = jax.nn.softmax(scores)
    if options.sinks is not None:
        weights *= share_beside_sinks(jax.nn.logsumexp(scores, -1, keepdims=True), options.sinks)
    weights = weights.astype(v.dtype)
    if options.dropout and options.seeds is not None:
        head_numbers = jnp.arange(q.shape[2]).reshape(*head_shape, 1, 1)
        query_seeds = fold(select(options.seeds)[:, None, None, :, None], head_numbers)
        key_seeds = options.seeds if options.key_seeds is None else options.key_seeds
        weights = drop(weights, options.dropout, fold(query_seeds, key_seeds[:, None, None, None]))
    return ungroup_heads(jnp.einsum("bkgts,bksd->bkgtd", weights, v))


def masked_scores(
    q: Array, k: Array, tokens: Tokens, options: AttentionOptions, select: QuerySelector = _all_queries
) -> Array:
    """Return the masked attention scores in float32, as [batch, kv heads, heads of each, queries, keys]."""
    scores = jnp.einsum("bkgtd,bksd->bkgts", group_heads(q, k.shape[1]), k, preferred_element_type=jnp.float32)
    scores = soft_cap(scores, options.soft_cap)
    visible, bias = _mask_and_bias(tokens, options, select)
    if bias is not None:
        scores += bias.reshape(len(bias), *scores.shape[1:3], *bias.shape[2:])
    return jnp.where(visible[:, None], scores, -1e30)


def share_beside_sinks(log_total: Array, sinks: Array) -> Array:
    """Return the probability that each head's sink leaves to the keys. `log_total` is the scores' logsumexp."""
    return jax.nn.sigmoid(log_total - sinks.reshape(*log_total.shape[1:3], 1, 1))


def _mask_and_bias(
    tokens: Tokens, options: AttentionOptions, select: QuerySelector = _all_queries
) -> tuple[Array, Array | None]:
    """Return which keys each query sees, [batch, 1, queries, keys], and the bias on its scores.

    Both go by positions, not by places in the row, so that an answer is as near its prompt as if it stood alone.
    """

    def paired(of_queries: Array, of_keys: Array) -> tuple[Array, Array]:
        return select(of_queries)[:, None, :, None], of_keys[:, None, None, :]

    keys = options.keys or tokens
    query_position, key_position = paired(tokens.positions, keys.positions)
    visible = jnp.equal(*paired(tokens.segments, keys.segments))
    if options.causal:
        ahead = 0 if options.ahead is None else select(options.ahead)[:, None, :, None]
        visible &= key_position <= query_position + ahead
    if options.window:
        behind = query_position - key_position
        near = (behind if options.causal else jnp.abs(behind)) < options.window
        visible &= near if options.ignores_window is None else near | options.ignores_window
    if tokens.branches and keys.branches:
        query_branch, key_branch = paired(tokens.branches.numbers, keys.branches.numbers)
        visible &= (key_branch == 0) | (query_branch == key_branch)
    bias = options.bias(query_position, key_position) if options.bias else None
    return visible, bias


def _blockwise(q: Array, k: Array, v: Array, tokens: Tokens, options: AttentionOptions, setup: ModuleSettings) -> Array:
    """Attend a block of queries at a time, and again for the gradient, so that memory is linear in the length."""
    mesh = setup.mesh
    q, k, v = (constrain(x, mesh, "batch", None, "kernel_heads") for x in (q, k, v))
    k = k.swapaxes(1, 2)
    v = v.swapaxes(1, 2)
    out = _by_query_blocks(lambda select: vanilla(select(q), k, v, tokens, options, select), q, _queries_at_once(setup))
    return constrain(out, mesh, "batch", "length", "heads", None)


def _by_query_blocks(
    attend_block: Callable[[QuerySelector], Array], q: Array, max_queries: int, tile: int = 1
) -> Array:
    """Join the results for blocks of at most `max_queries`, and keep nothing of them for the gradient."""
    length = q.shape[1]
    count = math.ceil(length / max_queries)
    size = round_up(math.ceil(length / count), tile)

    def block(index: Array) -> Array:
        def select(x: Array) -> Array:
            padded = jnp.pad(x, [(0, 0), (0, count * size - length)] + [(0, 0)] * (x.ndim - 2))
            return jax.lax.dynamic_slice_in_dim(padded, index * size, size, axis=1)

        return attend_block(select)

    # The indices are tied to q. Otherwise JAX would see that every layer has the same masks and biases, and compute
    # them all beforehand.
    indices, _ = jax.lax.optimization_barrier((jnp.arange(count), jax.lax.stop_gradient(q)))
    blocks = jax.lax.map(jax.checkpoint(block, prevent_cse=False), indices)
    return blocks.swapaxes(0, 1).reshape(len(q), -1, *q.shape[2:])[:, :length]


def _fused(
    kernel: Callable[..., Array], q: Array, k: Array, v: Array, tokens: Tokens, options: AttentionOptions, mesh: Mesh
) -> Array:
    """Run a fused kernel. Its window is compiled in, so layers that differ in it choose between two kernels."""

    def with_window(window: int | None) -> Array:
        windowed = partial(kernel, causal=options.causal, window=window)
        return _on_each_device(windowed, q, k, v, tokens, options, mesh)

    if options.window and options.ignores_window is not None:
        return jax.lax.cond(options.ignores_window, partial(with_window, None), partial(with_window, options.window))
    return with_window(options.window)


def _on_each_device(
    kernel: Callable[..., Array], q: Array, k: Array, v: Array, tokens: Tokens, options: AttentionOptions, mesh: Mesh
) -> Array:
    """Run a fused kernel on each device's own rows and heads, since the compiler cannot split it."""
    axes = ("batch", None, "kernel_heads", None)
    spec = sharding(mesh, q.shape, axes).spec
    if sharding(mesh, k.shape, axes).spec != spec:  # There are too few key heads to split as the queries' are.
        heads_per_key = q.shape[2] // k.shape[2]
        k = jnp.repeat(k, heads_per_key, axis=2)
        v = jnp.repeat(v, heads_per_key, axis=2)
    labels: list[Any] = [tokens.segments, options.ahead]
    if tokens.branches:
        labels.append(tokens.branches.numbers)

    def on_device(own_sinks: Array | None, *arrays: Array) -> Array:
        run = kernel if own_sinks is None else partial(kernel, sinks=own_sinks)
        if tokens.branches:
            return _answer_by_answer(run, tokens.branches.answers, tokens.branches.span, *arrays)
        return run(*arrays)

    label_specs = [sharding(mesh, tokens.segments.shape, axes).spec] * len(labels)
    in_specs = (PartitionSpec(spec[2]), spec, spec, spec, *label_specs)
    on_mesh = jax.shard_map(on_device, mesh=mesh, in_specs=in_specs, out_specs=spec, check_vma=False)
    return constrain(on_mesh(options.sinks, q, k, v, *labels), mesh, "batch", "length", "heads", None)


def _answer_by_answer(
    kernel: Callable[..., Array],
    answers: int,
    span: int,
    q: Array,
    k: Array,
    v: Array,
    segments: Array,
    ahead: Array | None,
    numbers: Array,
) -> Array:
    """Run a kernel that knows only segments on a plain row for each answer number, and scatter the results back."""
    span = min(round_up(span, SPLASH_TILE), segments.shape[1])
    in_prompt = numbers[:, None] == 0
    in_answer = numbers[:, None] == jnp.arange(1, answers + 1)[:, None]
    kept = (segments[:, None] > 0) & (in_prompt | in_answer)  # [batch, answers, length]
    order = jnp.argsort(~kept, stable=True)[..., :span]
    rows = jnp.arange(len(q))[:, None]

    def plain_rows(x: Array) -> Array:
        return x[rows[..., None], order].reshape(-1, span, *x.shape[2:])  # [batch x answers, span, heads, dim]

    plain_segments = jnp.take_along_axis(jnp.where(kept, segments[:, None], 0), order, axis=-1)
    plain_ahead = None if ahead is None else plain_rows(ahead)
    out = kernel(plain_rows(q), plain_rows(k), plain_rows(v), plain_segments.reshape(-1, span), plain_ahead)
    copy = jnp.maximum(numbers - 1, 0)  # A prompt's results come from its first copy.
    place = jnp.take_along_axis(kept.cumsum(-1) - 1, copy[:, None], axis=1)[:, 0]
    return out[rows * answers + copy, place]


def _cudnn(
    q: Array,
    k: Array,
    v: Array,
    segments: Array,
    ahead: Array | None,
    causal: bool,
    window: int | None,
    max_queries: int,
) -> Array:
    """Attend with cuDNN. It takes the mask as an array, so a long row goes a block of queries at a time."""
    places = jnp.broadcast_to(jnp.arange(q.shape[1]), segments.shape)
    tokens = Tokens(places, places, segments)
    options = AttentionOptions(causal=causal, window=window, ahead=ahead)

    def attend_block(select: QuerySelector, is_causal: bool = False) -> Array:
        visible, _ = _mask_and_bias(tokens, options, select)
        visible |= select(segments)[:, None, :, None] == 0  # Padding that sees no key at all would give NaN.
        return jax.nn.dot_product_attention(
            select(q), k, v, mask=visible, is_causal=is_causal, scale=1.0, implementation="cudnn"
        )

    if q.shape[1] <= max_queries:
        # The flag, which saves work, is for whole rows only.
        return attend_block(_all_queries, is_causal=causal and ahead is None)
    return _by_query_blocks(attend_block, q, max_queries, SPLASH_TILE)
