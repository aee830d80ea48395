"""The same products as elsewhere, arranged for XLA's CPU back end.

It multiplies by a transposed left side only after copying it, and fuses that copy with the work before it into a loop
that misses the cache. So the gradients here transpose the smaller side, and a barrier keeps XLA from undoing that.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

LEAST_QUERIES, MOST_STEPS = 64, 4


def _flipped(formula: str, small: Array, large: Array) -> Array:
    return jax.lax.optimization_barrier(jnp.einsum(formula, small, large)).swapaxes(-1, -2)


@jax.custom_vjp
def widen(x: Array, weight: Array) -> Array:
    """A linear layer whose output is wider than its input."""
    return jnp.einsum("...i,oi->...o", x, weight)


widen.defvjp(
    lambda x, weight: (widen(x, weight), (x, weight)),
    lambda kept, dy: (dy @ kept[1], _flipped("...i,...o->io", kept[0], dy)),
)


def causal_attention(q: Array, k: Array, v: Array, visible: Array) -> Array:
    """q is [batch, kv heads, group, length, dim]. Queries go in a few steps, each without the keys that follow it."""
    length, mask = q.shape[3], jnp.where(visible[:, None], 0, -1e30)
    size = math.ceil(length / max(1, min(MOST_STEPS, length // LEAST_QUERIES)))
    steps = [(slice(start, start + size), slice(start + size)) for start in range(0, length, size)]
    parts = [_attention(q[..., own, :], k[:, :, seen], v[:, :, seen], mask[..., own, seen]) for own, seen in steps]
    return jnp.concatenate(parts, axis=3)


def _forward(q: Array, k: Array, v: Array, mask: Array) -> tuple[Array, tuple[Array, ...]]:
    scores = jnp.einsum("bkgtd,bksd->bkgts", q, k, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(scores + mask).astype(v.dtype)
    out = jnp.einsum("bkgts,bksd->bkgtd", weights, v)
    return out, (q, k, v, weights, out)


def _backward(kept: tuple[Array, ...], d_out: Array) -> tuple[Array | None, ...]:
    q, k, v, weights, out = kept
    d_scores = weights * (jnp.einsum("bkgtd,bksd->bkgts", d_out, v) - (d_out * out).sum(-1, keepdims=True))
    d_k, d_v = (_flipped("bkgtd,bkgts->bkds", *pair) for pair in ((q, d_scores), (d_out, weights)))
    return jnp.einsum("bkgts,bksd->bkgtd", d_scores, k), d_k, d_v, None


@jax.custom_vjp
def _attention(q: Array, k: Array, v: Array, mask: Array) -> Array:
    return _forward(q, k, v, mask)[0]


_attention.defvjp(_forward, _backward)
