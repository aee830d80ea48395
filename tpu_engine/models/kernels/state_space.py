"""Mamba-2's state space (Dao and Gu, 2024) runs here a token at a time, or in chunks.

A head's state is a matrix. At each token it decays, the product of v and k is added, and q reads it. The paper calls
q, k and v C, B and the scaled x. Within a chunk that is attention under a decay, so all the work is matrix products
and only the chunks are in sequence. `chunks.py` keeps packed examples and answers apart.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from tpu_engine.models.inputs import Tokens
from tpu_engine.models.kernels import chunks
from tpu_engine.models.kernels.chunks import product

CHUNK = 128  # This is the side of a TPU's matrix unit.


class StateSpaceInputs(NamedTuple):
    """q, k and v have the compute type. Consecutive heads share a group's q and k."""

    q: Array  # [batch, length, groups, key_dim]
    k: Array  # [batch, length, groups, key_dim]
    v: Array  # [batch, length, heads, value_dim]
    log_decay: Array  # [batch, length, heads]


def step(inputs: StateSpaceInputs, tokens: Tokens, state: Array) -> tuple[Array, Array]:
    """Return the output for one more token in each row, and the state after it, [batch, heads, value_dim, key_dim]."""
    q, k, v, log_decay = (x[:, 0].astype(jnp.float32) for x in _without_padding(inputs, tokens))
    heads = v.shape[1]
    state = state * jnp.exp(log_decay)[..., None, None] + v[..., None] * _for_heads(k, heads)[..., None, :]
    return (state * _for_heads(q, heads)[..., None, :]).sum(-1)[:, None], state


def in_chunks(inputs: StateSpaceInputs, tokens: Tokens, state: Array | None = None) -> tuple[Array, Array]:
    """Return the outputs for whole rows, and the state after each row's last token that is not padding.

    A row's first example goes on from `state`, if that is given.
    """
    batch, length, heads, value_dim = inputs.v.shape
    masks = chunks.masks_of(tokens, CHUNK)
    by_chunk = jax.tree.map(lambda x: chunks.by_head(x, CHUNK), _without_padding(inputs, tokens))
    start = chunks.first_states(masks, (batch, heads, value_dim, inputs.k.shape[-1]), state)
    run_chunk = jax.checkpoint(_run_chunk, prevent_cse=False)  # The gradient keeps only each chunk's incoming states.
    states, out = jax.lax.scan(run_chunk, start, (by_chunk, masks))
    return chunks.joined(out, length), states[:, :, 0]


def _without_padding(inputs: StateSpaceInputs, tokens: Tokens) -> StateSpaceInputs:
    """Keep padding from adding to the state, and from decaying it."""
    is_real = tokens.segments[..., None] > 0
    return inputs._replace(v=inputs.v * is_real[..., None], log_decay=inputs.log_decay * is_real)


def _for_heads(x: Array, heads: int) -> Array:
    """Give each head its group's part of an array that starts with [batch, groups]."""
    return jnp.repeat(x, heads // x.shape[1], axis=1)


def _run_chunk(states: Array, chunk: tuple[StateSpaceInputs, chunks.Masks]) -> tuple[Array, Array]:
    """Return a chunk's outgoing states and its outputs. States are [batch, heads, state, value_dim, key_dim]."""
    (q, k, v, log_decay), masks = chunk  # [batch, groups or heads, token, ...]
    heads = v.shape[1]
    decays = chunks.decays_of(log_decay, masks)

    scores = _for_heads(product("bgik,bgjk->bgij", q, k), heads) * decays.between
    out = product("bhij,bhjv->bhiv", scores.astype(v.dtype), v)
    incoming = product("bhtk,bhsvk->bhstv", _for_heads(q, heads), states.astype(v.dtype))
    out += (incoming * decays.entering[..., None]).sum(2)

    leaving = (decays.leaving[..., None] * v[:, :, None]).astype(v.dtype)
    added = product("bhstv,bhtk->bhsvk", leaving, _for_heads(k, heads))
    return chunks.surviving_states(states, decays.surviving) + added, out.astype(v.dtype)
