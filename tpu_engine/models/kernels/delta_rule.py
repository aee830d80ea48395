"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024) runs here a token at a time, or in chunks.

A head's state is a matrix from keys to values. At each token it decays, its answer for k moves towards v, and q reads
it. Within a chunk, those moves solve a triangular system, so all the work is matrix products and only the chunks are
in sequence. `chunks.py` keeps packed examples and answers apart.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tpu_engine.models.inputs import Tokens
from tpu_engine.models.kernels import chunks
from tpu_engine.models.kernels.chunks import product

CHUNK = 64  # It must be a power of two.

_exact_product = partial(jnp.matmul, precision="highest")


class DeltaInputs(NamedTuple):
    """The rule's inputs all start with [batch, length, heads]. q, k and v have one more axis, and the compute type."""

    q: Array
    k: Array
    v: Array
    rate: Array  # It says how far the answer moves, from 0 to 1.
    log_decay: Array


class _Chunk(NamedTuple):
    """A chunk needs these arrays beside its incoming states. All start with [batch, heads]."""

    q: Array
    k: Array
    v: Array
    solver: Array  # [token, token]. It maps the errors of the incoming state's answers to the tokens' moves.
    reads: Array  # [token, token]. A query sees this much of each move.
    entering: Array  # [incoming state, token]. This much of the state is left at the token.
    leaving: Array  # [outgoing state, token]. This much of the token's move is left in the state.
    surviving: Array  # [outgoing state, incoming state]


def step(inputs: DeltaInputs, tokens: Tokens, state: Array) -> tuple[Array, Array]:
    """Return the output for one more token in each row, and the state after it, [batch, heads, key_dim, value_dim]."""
    q, k, v, rate, log_decay = (x[:, 0].astype(jnp.float32) for x in _without_padding(inputs, tokens))
    state *= jnp.exp(log_decay)[..., None, None]
    move = rate[..., None] * (v - (state * k[..., None]).sum(-2))
    state += k[..., None] * move[..., None, :]
    return (state * q[..., None]).sum(-2)[:, None], state


def in_chunks(inputs: DeltaInputs, tokens: Tokens, state: Array | None = None) -> tuple[Array, Array]:
    """Return the outputs for whole rows, and the state after each row's last token that is not padding.

    A row's first example goes on from `state`, if that is given.
    """
    batch, length, heads, key_dim = inputs.k.shape
    inputs = _without_padding(inputs, tokens)
    masks = chunks.masks_of(tokens, CHUNK)
    prepared = _prepare(jax.tree.map(lambda x: chunks.by_head(x, CHUNK), inputs), masks)

    start = chunks.first_states(masks, (batch, heads, key_dim, inputs.v.shape[-1]), state)
    run_chunk = jax.checkpoint(_run_chunk, prevent_cse=False)  # The gradient keeps only each chunk's incoming states.
    states, out = jax.lax.scan(run_chunk, start, prepared)  # out: [chunks, batch, heads, token, value_dim]
    return chunks.joined(out, length), states[:, :, 0]


def _without_padding(inputs: DeltaInputs, tokens: Tokens) -> DeltaInputs:
    """Keep padding from moving or decaying the state."""
    is_real = tokens.segments[..., None] > 0
    return inputs._replace(rate=inputs.rate * is_real, log_decay=inputs.log_decay * is_real)


def _prepare(inputs: DeltaInputs, masks: chunks.Masks) -> _Chunk:
    """Compute for all chunks at once what does not depend on the state.

    The inputs are [chunks, batch, heads, token, ...].
    """
    decays = chunks.decays_of(inputs.log_decay, masks)
    overlaps = product("...ik,...jk->...ij", inputs.k, inputs.k) * decays.between
    interference = jnp.tril(inputs.rate[..., None] * overlaps, -1)
    return _Chunk(
        q=inputs.q,
        k=inputs.k,
        v=inputs.v,
        solver=(_inverse(interference) * inputs.rate[..., None, :]).astype(inputs.v.dtype),
        reads=(product("...ik,...jk->...ij", inputs.q, inputs.k) * decays.between).astype(inputs.v.dtype),
        entering=decays.entering,
        leaving=decays.leaving,
        surviving=decays.surviving,
    )


def _run_chunk(states: Array, chunk: _Chunk) -> tuple[Array, Array]:
    """Return a chunk's outgoing states and outputs. States are [batch, heads, state, key_dim, value_dim] in float32."""
    dtype = chunk.v.dtype

    def read_incoming(keys: Array) -> Array:
        return (product("bhtk,bhskv->bhstv", keys, states.astype(dtype)) * chunk.entering[..., None]).sum(2)

    errors = chunk.v - read_incoming(chunk.k)
    moves = product("bhij,bhjv->bhiv", chunk.solver, errors.astype(dtype)).astype(dtype)
    out = read_incoming(chunk.q) + product("bhij,bhjv->bhiv", chunk.reads, moves)
    leaving_keys = (chunk.leaving[..., None] * chunk.k[:, :, None]).astype(dtype)
    old = chunks.surviving_states(states, chunk.surviving)
    return old + product("bhstk,bhtv->bhskv", leaving_keys, moves), out.astype(dtype)


@jax.custom_vjp
def _inverse(lower: Array) -> Array:
    """Return the inverse of the identity plus a strictly lower triangular matrix.

    The inverses of blocks on the diagonal give those of blocks twice as large, by two products. A power series needs
    as few, but its terms cancel ruinously when keys repeat.
    """
    rows, columns = np.indices((CHUNK, CHUNK))
    inverse = jnp.eye(CHUNK) - jnp.where(rows // 2 == columns // 2, lower, 0)
    size = 2
    while size < CHUNK:
        joins_blocks = (rows // size != columns // size) & (rows // (2 * size) == columns // (2 * size))
        inverse -= _exact_product(_exact_product(inverse, jnp.where(joins_blocks, lower, 0)), inverse)
        size *= 2
    return inverse


def _inverse_forward(lower: Array) -> tuple[Array, Array]:
    inverse = _inverse(lower)
    return inverse, inverse


def _inverse_backward(inverse: Array, d_inverse: Array) -> tuple[Array]:
    transposed = inverse.swapaxes(-1, -2)
    return (-_exact_product(_exact_product(transposed, d_inverse), transposed),)


_inverse.defvjp(_inverse_forward, _inverse_backward)
