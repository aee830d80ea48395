"""These functions compute the usual products in an arrangement that suits XLA's CPU back end.

It multiplies by a transposed left side only after copying it, and fuses that copy with the work before it into a loop
that misses the cache. So the gradients here transpose the smaller side, and a barrier keeps XLA from undoing that.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

from tpu_engine.hardware.sharding import is_for_decoding, platform

FEW_ROWS = 128
MIN_QUERIES = 64
MAX_STEPS = 4


def _transposed_product(formula: str, small: Array, large: Array) -> Array:
    return jax.lax.optimization_barrier(jnp.einsum(formula, small, large)).swapaxes(-1, -2)


def has_few_rows(x: Array, mesh: Mesh) -> bool:
    """Tell whether `x` has few tokens, in decoding or a prefill on one CPU device."""
    is_alone = platform(mesh) == "cpu" and mesh.size == 1
    return is_alone and is_for_decoding(mesh) and 1 < math.prod(x.shape[:-1]) <= FEW_ROWS


def project_few_rows(x: Array, weight: Array, dtype: DTypeLike) -> Array:
    """Apply a linear layer with its weight on the left.

    XLA repacks a product's right side, so that is the small one.
    """
    columns = jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1]).T)
    product = jax.lax.optimization_barrier(jnp.matmul(weight, columns, preferred_element_type=dtype))
    return product.T.reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def widen(x: Array, weight: Array) -> Array:
    """Apply a linear layer whose output is wider than its input."""
    return jnp.einsum("...i,oi->...o", x, weight)


def _widen_forward(x: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
    return widen(x, weight), (x, weight)


def _widen_backward(residuals: tuple[Array, Array], d_y: Array) -> tuple[Array, Array]:
    x, weight = residuals
    return d_y @ weight, _transposed_product("...i,...o->io", x, d_y)


widen.defvjp(_widen_forward, _widen_backward)


def causal_attention(q: Array, k: Array, v: Array, visible: Array) -> Array:
    """Compute causal attention in a few steps of queries, each without the keys that follow it.

    q is [batch, kv heads, heads of each, length, dim], and k and v are [batch, kv heads, length, dim].
    """
    length = q.shape[3]
    mask = jnp.where(visible[:, None], 0, -1e30)
    steps = max(1, min(MAX_STEPS, length // MIN_QUERIES))
    size = math.ceil(length / steps)
    parts = []
    for start in range(0, length, size):
        end = start + size
        parts.append(_attention(q[..., start:end, :], k[:, :, :end], v[:, :, :end], mask[..., start:end, :end]))
    return jnp.concatenate(parts, axis=3)


def _attention_forward(q: Array, k: Array, v: Array, mask: Array) -> tuple[Array, tuple[Array, ...]]:
    scores = jnp.einsum("bkgtd,bksd->bkgts", q, k, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(scores + mask).astype(v.dtype)
    out = jnp.einsum("bkgts,bksd->bkgtd", weights, v)
    return out, (q, k, v, weights, out)


def _attention_backward(residuals: tuple[Array, ...], d_out: Array) -> tuple[Array | None, ...]:
    q, k, v, weights, out = residuals
    d_scores = weights * (jnp.einsum("bkgtd,bksd->bkgts", d_out, v) - (d_out * out).sum(-1, keepdims=True))
    d_k = _transposed_product("bkgtd,bkgts->bkds", q, d_scores)
    d_v = _transposed_product("bkgtd,bkgts->bkds", d_out, weights)
    return jnp.einsum("bkgts,bksd->bkgtd", d_scores, k), d_k, d_v, None


@jax.custom_vjp
def _attention(q: Array, k: Array, v: Array, mask: Array) -> Array:
    out, _ = _attention_forward(q, k, v, mask)
    return out


_attention.defvjp(_attention_forward, _attention_backward)
