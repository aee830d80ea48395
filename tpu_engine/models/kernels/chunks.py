"""Recurrent layers run a row in chunks. This module says what each token of a chunk goes on from, and what decays.

A token goes on from its predecessor in its own sequence, which is not always its neighbour in the row: an example
starts from nothing, and an answer from the end of its prompt. Inside a chunk a mask says which tokens came before
which. A chunk hands on the state at its last token and, in rows with branches, that at the last prompt's end.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tpu_engine.hardware.sharding import round_up
from tpu_engine.models.inputs import Tokens


class Masks(NamedTuple):
    """These masks say what each token and each outgoing state depends on. All start with [chunks, batch, 1]."""

    sees: Array  # [token, earlier token or itself]
    token_from: Array  # [incoming state, token]
    state_has: Array  # [outgoing state, token]
    state_from: Array  # [outgoing state, incoming state]


class Decays(NamedTuple):
    """For each of the `Masks`, this says how much is left after decay. The masks' axis of size 1 is now the heads."""

    between: Array  # This much of what an earlier token wrote is left at the token.
    entering: Array  # This much of the incoming state is left at the token.
    leaving: Array  # This much of what the token wrote is left in the outgoing state.
    surviving: Array  # This much of the incoming state is left in the outgoing one.


def by_head(x: Array, size: int) -> Array:
    """Cut [batch, length, heads, ...] into [chunks, batch, heads, token, ...]."""
    return _split(x, size).swapaxes(2, 3)


def joined(out: Array, length: int) -> Array:
    """Undo `by_head`, for outputs that are [chunks, batch, heads, token, dim]."""
    _, batch, heads, _, dim = out.shape
    return out.transpose(1, 0, 3, 2, 4).reshape(batch, -1, heads, dim)[:, :length]


def first_states(masks: Masks, shape: tuple[int, ...], state: Array | None) -> Array:
    """Return the first chunk's incoming states, [batch, heads, state, rows, columns], for a state of this shape."""
    states = jnp.zeros((*shape[:2], masks.state_from.shape[-1], *shape[2:]), jnp.float32)
    return states if state is None else states.at[:, :, 0].set(state)


def _split(x: Array, size: int, mode: str = "constant") -> Array:
    """Cut [batch, length, ...] into [chunks, batch, token, ...]."""
    missing = round_up(x.shape[1], size) - x.shape[1]
    padded = jnp.pad(x, [(0, 0), (0, missing)] + [(0, 0)] * (x.ndim - 2), mode)
    return padded.reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1)


def masks_of(tokens: Tokens, size: int) -> Masks:
    # Padding counts as more of the sequence before it, which carries that sequence's state to the row's end.
    places = jnp.arange(tokens.segments.shape[1])
    last_real = jax.lax.cummax(jnp.where(tokens.segments > 0, places, 0), axis=1)
    numbers = tokens.branches.numbers if tokens.branches else jnp.zeros_like(tokens.segments)
    segment, branch = (
        _split(jnp.take_along_axis(x, last_real, axis=1), size, "edge") for x in (tokens.segments, numbers)
    )

    is_same_example = segment[..., :, None] == segment[..., None, :]
    is_on_path = (branch[..., None, :] == 0) | (branch[..., :, None] == branch[..., None, :])
    sees = is_same_example & is_on_path & np.tri(size, dtype=bool)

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
    stacked = Masks(sees, jnp.stack(token_from, axis=2), jnp.stack(state_has, axis=2), jnp.stack(state_from, axis=2))
    return jax.tree.map(lambda mask: mask[:, :, None], stacked)  # Every head has the same masks.


def decays_of(log_decay: Array, masks: Masks) -> Decays:
    """Compute the decays from each token's own, which is [..., heads, token]."""

    def masked_exp(mask: Array, exponent: Array) -> Array:
        return jnp.exp(jnp.where(mask, exponent, -jnp.inf))  # A masked exponent may be large, and would overflow.

    log_decay = log_decay[..., None, :]
    # The decay is summed from the chunk's start, along the token's own path.
    to_token = jnp.where(masks.sees, log_decay, 0).sum(-1)
    to_state = jnp.where(masks.state_has, log_decay, 0).sum(-1, keepdims=True)
    return Decays(
        between=masked_exp(masks.sees, to_token[..., :, None] - to_token[..., None, :]),
        entering=masked_exp(masks.token_from, to_token[..., None, :]),
        leaving=masked_exp(masks.state_has, to_state - to_token[..., None, :]),
        surviving=masked_exp(masks.state_from, to_state),
    )


def surviving_states(states: Array, surviving: Array) -> Array:
    """Return what is left of a chunk's incoming states in its outgoing ones."""
    return (surviving[..., None, None] * states[:, :, None]).sum(3)


def product(formula: str, left: Array, right: Array) -> Array:
    return jnp.einsum(formula, left, right, preferred_element_type=jnp.float32)
