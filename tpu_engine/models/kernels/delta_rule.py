"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024) runs here a token at a time, or in chunks.

A head's state is a matrix from keys to values. At each token it decays, its answer for k moves towards v, and q reads
it. Within a chunk, those moves solve a triangular system, so all the work is matrix products and only the chunks are
in sequence.

A token goes on from its predecessor in its own sequence, which is not always its neighbour in the row: an example
starts from nothing, and an answer from the end of its prompt. Inside a chunk a mask says which tokens came before
which. A chunk hands on the state at its last token and, in rows with branches, that at the last prompt's end.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tpu_engine.hardware.sharding import round_up
from tpu_engine.models.inputs import Tokens

CHUNK = 64  # It must be a power of two.

_exact_product = partial(jnp.matmul, precision="highest")


class DeltaInputs(NamedTuple):
    """The rule's inputs all start with [batch, length, heads]. q, k and v have one more axis, and the compute type."""

    q: Array
    k: Array
    v: Array
    rate: Array  # It says how far the answer moves, from 0 to 1.
    log_decay: Array


class _Masks(NamedTuple):
    """These masks say what each token and each outgoing state depends on. All start with [chunks, batch, 1]."""

    sees: Array  # [token, earlier token or itself]
    token_from: Array  # [incoming state, token]
    state_has: Array  # [outgoing state, token]
    state_from: Array  # [outgoing state, incoming state]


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
    masks = _masks(tokens)
    chunks = _prepare(jax.tree.map(lambda x: _split(x).swapaxes(2, 3), inputs), masks)

    start = jnp.zeros((batch, heads, masks.state_from.shape[-1], key_dim, inputs.v.shape[-1]), jnp.float32)
    if state is not None:
        start = start.at[:, :, 0].set(state)
    run_chunk = jax.checkpoint(_run_chunk, prevent_cse=False)  # The gradient keeps only each chunk's incoming states.
    states, out = jax.lax.scan(run_chunk, start, chunks)  # out: [chunks, batch, heads, token, value_dim]
    return out.transpose(1, 0, 3, 2, 4).reshape(batch, -1, heads, out.shape[-1])[:, :length], states[:, :, 0]


def _without_padding(inputs: DeltaInputs, tokens: Tokens) -> DeltaInputs:
    """Keep padding from moving or decaying the state."""
    is_real = tokens.segments[..., None] > 0
    return inputs._replace(rate=inputs.rate * is_real, log_decay=inputs.log_decay * is_real)


def _split(x: Array, mode: str = "constant") -> Array:
    """Cut [batch, length, ...] into [chunks, batch, token, ...]."""
    missing = round_up(x.shape[1], CHUNK) - x.shape[1]
    padded = jnp.pad(x, [(0, 0), (0, missing)] + [(0, 0)] * (x.ndim - 2), mode)
    return padded.reshape(len(x), -1, CHUNK, *x.shape[2:]).swapaxes(0, 1)


def _masks(tokens: Tokens) -> _Masks:
    # Padding counts as more of the sequence before it, which carries that sequence's state to the row's end.
    places = jnp.arange(tokens.segments.shape[1])
    last_real = jax.lax.cummax(jnp.where(tokens.segments > 0, places, 0), axis=1)
    numbers = tokens.branches.numbers if tokens.branches else jnp.zeros_like(tokens.segments)
    segment, branch = (_split(jnp.take_along_axis(x, last_real, axis=1), "edge") for x in (tokens.segments, numbers))

    is_same_example = segment[..., :, None] == segment[..., None, :]
    is_on_path = (branch[..., None, :] == 0) | (branch[..., :, None] == branch[..., None, :])
    sees = is_same_example & is_on_path & np.tri(CHUNK, dtype=bool)

    # These labels are of the previous chunk's last token. The row's first token stands before the first chunk.
    segment_before = jnp.concatenate([segment[:1, :, :1], segment[:-1, :, -1:]])
    branch_before = jnp.concatenate([branch[:1, :, :1], branch[:-1, :, -1:]])
    goes_on = segment == segment_before
    token_from = [goes_on & (branch == branch_before)]
    state_has = [sees[..., -1, :]]
    if tokens.branches:
        token_from.append(goes_on & (branch != branch_before))
        state_has.append(is_same_example[..., -1, :] & (branch == 0))
    state_from = [jnp.stack([source[..., -1] for source in token_from], axis=-1)]
    if tokens.branches:
        state_from.append(goes_on[..., -1:] & np.array([False, True]))
    stacked = _Masks(sees, jnp.stack(token_from, axis=2), jnp.stack(state_has, axis=2), jnp.stack(state_from, axis=2))
    return jax.tree.map(lambda mask: mask[:, :, None], stacked)  # Every head has the same masks.


def _prepare(inputs: DeltaInputs, masks: _Masks) -> _Chunk:
    """Compute for all chunks at once what does not depend on the state.

    The inputs are [chunks, batch, heads, token, ...].
    """

    def masked_exp(mask: Array, exponent: Array) -> Array:
        return jnp.exp(jnp.where(mask, exponent, -jnp.inf))  # A masked exponent may be large, and would overflow.

    log_decay = inputs.log_decay[..., None, :]
    # The decay is summed from the chunk's start, along the token's own path.
    to_token = jnp.where(masks.sees, log_decay, 0).sum(-1)
    to_state = jnp.where(masks.state_has, log_decay, 0).sum(-1, keepdims=True)
    between = masked_exp(masks.sees, to_token[..., :, None] - to_token[..., None, :])
    overlaps = _product("...ik,...jk->...ij", inputs.k, inputs.k) * between
    interference = jnp.tril(inputs.rate[..., None] * overlaps, -1)
    return _Chunk(
        q=inputs.q,
        k=inputs.k,
        v=inputs.v,
        solver=(_inverse(interference) * inputs.rate[..., None, :]).astype(inputs.v.dtype),
        reads=(_product("...ik,...jk->...ij", inputs.q, inputs.k) * between).astype(inputs.v.dtype),
        entering=masked_exp(masks.token_from, to_token[..., None, :]),
        leaving=masked_exp(masks.state_has, to_state - to_token[..., None, :]),
        surviving=masked_exp(masks.state_from, to_state),
    )


def _run_chunk(states: Array, chunk: _Chunk) -> tuple[Array, Array]:
    """Return a chunk's outgoing states and outputs. States are [batch, heads, state, key_dim, value_dim] in float32."""
    dtype = chunk.v.dtype

    def read_incoming(keys: Array) -> Array:
        return (_product("bhtk,bhskv->bhstv", keys, states.astype(dtype)) * chunk.entering[..., None]).sum(2)

    errors = chunk.v - read_incoming(chunk.k)
    moves = _product("bhij,bhjv->bhiv", chunk.solver, errors.astype(dtype)).astype(dtype)
    out = read_incoming(chunk.q) + _product("bhij,bhjv->bhiv", chunk.reads, moves)
    leaving_keys = (chunk.leaving[..., None] * chunk.k[:, :, None]).astype(dtype)
    old = (chunk.surviving[..., None, None] * states[:, :, None]).sum(3)
    return old + _product("bhstk,bhtv->bhskv", leaving_keys, moves), out.astype(dtype)


def _product(formula: str, left: Array, right: Array) -> Array:
    return jnp.einsum(formula, left, right, preferred_element_type=jnp.float32)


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
