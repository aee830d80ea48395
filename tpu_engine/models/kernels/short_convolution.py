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


def last_inputs(x: Array, tokens: Tokens, count: int) -> Array:
    """Return the last `count` inputs of rows of one example each, for `step`. Zeros stand before a short one."""
    places = (tokens.segments > 0).sum(1, keepdims=True) + jnp.arange(-count, 0)
    return jnp.where(places[..., None] >= 0, take(x, jnp.maximum(places, 0)), 0)


def step(x: Array, kernel: Array, recent: Array) -> tuple[Array, Array]:
    """Return the result for one more token in each row, and the inputs to keep for the next."""
    window = jnp.concatenate([recent, x], axis=1)
    return (window.astype(jnp.float32) * kernel.T).sum(1, keepdims=True), window[:, 1:]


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
