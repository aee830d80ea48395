"""Each channel is convolved causally over a few tokens. Inputs are [batch, length, channels]; results are float32.

The kernel is [channels, taps], and its last tap is for the token itself.
"""

import jax
import jax.numpy as jnp
from jax import Array

from tpu_engine.models.inputs import Tokens
from tpu_engine.models.modules import take


def convolve(x: Array, kernel: Array, tokens: Tokens) -> Array:
    """Convolve within each example of a packed row. Before an answer's first tokens come the last of its prompt."""
    total = jnp.zeros(x.shape, jnp.float32)
    for distance in range(kernel.shape[1]):
        is_in_example = tokens.positions >= distance
        earlier = jnp.where(is_in_example[..., None], _earlier(x, tokens, distance), 0)
        total += earlier.astype(jnp.float32) * kernel[:, -1 - distance]
    return total


def resume(x: Array, kernel: Array, recent: Array, tokens: Tokens) -> tuple[Array, Array]:
    """Convolve rows that follow their `recent` inputs, [batch, taps - 1, channels]. Return the inputs to keep too."""
    window = jnp.concatenate([recent, x], axis=1)
    total = jnp.zeros(x.shape, jnp.float32)
    for tap in range(kernel.shape[1]):
        total += window[:, tap : tap + x.shape[1]].astype(jnp.float32) * kernel[:, tap]
    kept = (tokens.segments > 0).sum(1, keepdims=True) + jnp.arange(recent.shape[1])
    return total, take(window, kept)


def _earlier(x: Array, tokens: Tokens, distance: int) -> Array:
    """Return for each token the input `distance` positions before it, if there is one."""
    if tokens.branches is None or distance == 0:
        return jnp.pad(x, [(0, 0), (distance, 0), (0, 0)])[:, : x.shape[1]]
    example_start = _start_of_run(tokens.segments)
    branch_start = jnp.maximum(example_start, _start_of_run(tokens.branches.numbers))
    in_branch = jnp.arange(x.shape[1]) - distance
    in_prompt = example_start + tokens.positions - distance
    return take(x, jnp.maximum(jnp.where(in_branch >= branch_start, in_branch, in_prompt), 0))


def _start_of_run(labels: Array) -> Array:
    """Return for each index the index at which its run of equal labels begins."""
    is_start = labels != jnp.roll(labels, 1, axis=1)
    return jax.lax.cummax(jnp.where(is_start, jnp.arange(labels.shape[1]), 0), axis=1)
