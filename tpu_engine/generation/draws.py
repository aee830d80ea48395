"""A row's next token is drawn from its logits here, by temperature, top-k and top-p."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


class Drawn(NamedTuple):
    token: Array
    log_prob: Array
    candidates: Array  # [rows, count]


def pick(
    logits: Array, keys: Array, temperature: ArrayLike, top_k: ArrayLike, top_p: ArrayLike, candidates: int = 0
) -> Drawn:
    """Draw each row's next token. A setting is one number, or one for each row. A `top_k` of 0 is off."""
    temperatures = jnp.reshape(temperature, (-1, 1))
    top_ks = jnp.reshape(top_k, (-1, 1))
    top_ps = jnp.reshape(top_p, (-1, 1))
    is_random = temperatures > 0
    log_probs = jax.nn.log_softmax(logits / jnp.where(is_random, jnp.maximum(temperatures, 1e-6), 1))
    any_filter = (is_random & ((top_ks > 0) | (top_ps < 1))).any()
    allowed = jax.lax.cond(any_filter, lambda: _keep_top(log_probs, top_ks, top_ps), lambda: log_probs)

    def greedy() -> Array:
        return logits.argmax(-1)

    def draw() -> Array:
        return jnp.where(is_random[:, 0], jax.vmap(jax.random.categorical)(keys, allowed), greedy())

    token = jax.lax.cond(is_random.any(), draw, greedy)
    drawn = Drawn(token, jnp.take_along_axis(log_probs, token[:, None], axis=-1)[:, 0], token[:, None][:, :0])
    return among_candidates(drawn, allowed, candidates) if candidates else drawn


def among_candidates(drawn: Drawn, allowed: Array, count: int) -> Drawn:
    """List the ids that the filters left, padded with -1, and take the log-probability over those alone.

    Where more than `count` are left, none is listed, and the log-probability stays that over all tokens.
    """
    so_far = jnp.cumsum(allowed > -jnp.inf, axis=-1)
    left = so_far[:, -1:]
    numbers = jnp.arange(1, count + 1)
    ids = jax.vmap(jnp.searchsorted, in_axes=(0, None))(so_far, numbers)
    is_listed = left <= count
    log_prob = drawn.log_prob - jnp.where(is_listed[:, 0], jax.nn.logsumexp(allowed, axis=-1), 0)
    return Drawn(drawn.token, log_prob, jnp.where(is_listed & (numbers <= left), ids, -1))


def _keep_top(log_probs: Array, top_k: Array, top_p: Array) -> Array:
    """Apply top-k and then top-p: the other tokens get minus infinity. Tokens that tie at a limit all stay."""
    vocab = log_probs.shape[-1]
    # The bits of a positive float rise with it, so these are integers from 0 up, the likeliest token's first.
    ranks = jax.lax.bitcast_convert_type(jnp.abs(log_probs.astype(jnp.float32)), jnp.int32)

    def within_top_k() -> Array:
        return ranks <= _lowest_rank_reaching(ranks, jnp.ones_like(ranks), jnp.where(top_k > 0, top_k, vocab))

    in_top_k = jax.lax.cond((top_k > 0).any(), within_top_k, lambda: jnp.ones_like(ranks, bool))

    def within_top_p() -> Array:
        shares = jax.nn.softmax(log_probs, where=in_top_k)
        last = jnp.maximum(_lowest_rank_reaching(ranks, shares, top_p), ranks.min(-1, keepdims=True))
        return in_top_k & ((ranks <= last) | (top_p >= 1))

    kept = jax.lax.cond((top_p < 1).any(), within_top_p, lambda: in_top_k)
    return jnp.where(kept, log_probs, -jnp.inf)


def _lowest_rank_reaching(ranks: Array, amounts: Array, wanted: Array) -> Array:
    """Find each row's lowest rank up to which the amounts sum to `wanted`, bit by bit and with no sort."""

    def settle_bit(step: Array, found: Array) -> Array:
        with_bit = found | (1 << (30 - step))
        below = jnp.where(ranks < with_bit, amounts, 0).sum(-1, keepdims=True)
        return jnp.where(below < wanted, with_bit, found)

    return jax.lax.fori_loop(0, 31, settle_bit, jnp.zeros_like(ranks[:, :1]))
