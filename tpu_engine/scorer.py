"""Log-probabilities of the supervised tokens only, a chunk at a time, so that full logits never exist."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tpu_engine.models.decoder import Decoder, Head
from tpu_engine.sharding import constrain, platform, shards

# Logits that one device holds at once: enough to keep its matrix unit busy.
LOGITS_A_CHUNK = {"cpu": 2**24, "gpu": 2**28, "tpu": 2**27}


def score(model: Decoder, hidden: Array, ids: Array, supervised: Array, temperature: float = 1.0) -> Array:
    """[batch, length]: at each supervised token its log-probability, and 0 elsewhere."""
    mesh, (batch, length) = model.setup.mesh, ids.shape
    rows, spans = shards(mesh, "batch"), shards(mesh, "length")

    def by_device(x: Array) -> Array:
        x = x.reshape(rows, batch // rows, spans, length // spans, *x.shape[2:]).swapaxes(1, 2)
        return constrain(x.reshape(rows * spans, -1, *x.shape[4:]), mesh, "tokens")

    def log_probs(head: Head, hidden: Array, labels: Array) -> Array:
        logits = constrain(head(hidden), mesh, "tokens", None, "vocab") / temperature
        # A masked sum, because a gather would pull a sharded vocabulary onto one device.
        chosen = jnp.where(labels[..., None] == jnp.arange(logits.shape[-1]), logits, 0).sum(-1)
        return chosen - jax.nn.logsumexp(logits, axis=-1)

    # Each device moves the positions that predict a label to its front, and stops after the last of them.
    wanted, labels = by_device(jnp.roll(supervised, -1, axis=1)), by_device(jnp.roll(ids, -1, axis=1))
    held = wanted.shape[1]
    chunk = min(held, 1 << (LOGITS_A_CHUNK[platform(mesh)] // model.setup.arch.vocab).bit_length() - 1)
    order = jnp.argsort(~wanted, axis=1, stable=True)
    padded = jnp.pad(order, [(0, 0), (0, -held % chunk)])
    take = jax.vmap(lambda x, index: x[index])
    chunks = -(-wanted.sum(axis=1).max() // chunk)
    found = _in_chunks(log_probs, chunk, chunks, model.head, take(by_device(hidden), padded), take(labels, padded))
    found = jnp.where(wanted, take(found, jnp.argsort(order, axis=1)), 0)
    found = found.reshape(rows, spans, batch // rows, -1).swapaxes(1, 2).reshape(batch, length)
    return jnp.roll(found, 1, axis=1)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _in_chunks(
    function: Callable[..., Array], size: int, count: Array, head: Head, hidden: Array, labels: Array
) -> Array:
    """JAX cannot differentiate a loop whose length is data, so the backward loop is written out below."""

    def forward(i: Array, found: Array) -> Array:
        part = function(head, *(jax.lax.dynamic_slice_in_dim(x, i * size, size, 1) for x in (hidden, labels)))
        return jax.lax.dynamic_update_slice_in_dim(found, part, i * size, 1)

    return jax.lax.fori_loop(0, count, forward, jnp.zeros(labels.shape, jnp.float32))


def _forward(function: Callable[..., Array], size: int, *inputs: Any) -> tuple[Array, tuple[Any, ...]]:
    return _in_chunks(function, size, *inputs), inputs


def _backward(function: Callable[..., Array], size: int, inputs: tuple[Any, ...], upstream: Array) -> tuple[Any, ...]:
    count, head, hidden, labels = inputs

    def backward(i: Array, totals: tuple[Head, Array]) -> tuple[Head, Array]:
        states, wanted, slope = (jax.lax.dynamic_slice_in_dim(x, i * size, size, 1) for x in (hidden, labels, upstream))
        d_head, d_states = jax.vjp(lambda head, states: function(head, states, wanted), head, states)[1](slope)
        d_hidden = jax.lax.dynamic_update_slice_in_dim(totals[1], d_states, i * size, 1)
        return jax.tree.map(jnp.add, totals[0], d_head), d_hidden

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), head), jnp.zeros_like(hidden)
    d_head, d_hidden = jax.lax.fori_loop(0, count, backward, zeros)
    return None, jax.tree.map(lambda d, x: d.astype(x.dtype), d_head, head), d_hidden, None


_in_chunks.defvjp(_forward, _backward)
