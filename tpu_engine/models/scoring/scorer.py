"""The scorer computes the log-probabilities of the supervised tokens, a tile of the vocabulary at a time."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from tpu_engine.models.decoder import Decoder
from tpu_engine.models.scoring.tiled_head import VERY_LOW, HeadInput, SupervisedTokens, Tiling, vocab_tiles


class _Totals(NamedTuple):
    """These are the forward pass's sums over the tiles so far. Both are [devices, tokens]."""

    label_logits: Array
    normalisers: Array  # Each is the logsumexp of a token's logits.


class _Residuals(NamedTuple):
    """The forward pass keeps these for the backward pass."""

    chunk_count: Array
    head: HeadInput
    labels: Array
    normalisers: Array


def score(model: Decoder, hidden: Array, ids: Array, supervised: Array, temperature: float = 1.0) -> Array:
    """Return the log-probability of each supervised token, and 0 elsewhere, as [batch, length]."""
    mesh = model.setup.mesh
    (tiles,) = vocab_tiles([model.head], mesh)
    tokens = SupervisedTokens(supervised, mesh, logits_per_token=tiles.ids.shape[1])
    tiling = Tiling(mesh, tokens.chunk_size, (model.head.cap,), temperature)
    labels = tokens.gather(jnp.roll(ids, -1, axis=1))
    return tokens.at_labels(_log_probs(tiling, tokens.chunk_count, HeadInput(tiles, tokens.gather(hidden)), labels))


def _forward(tiling: Tiling, chunk_count: Array, head: HeadInput, labels: Array) -> tuple[Array, _Residuals]:
    def add(totals: _Totals, labels: Array, ids: Array, logits: Array) -> _Totals:
        # This is a masked sum, because a gather would pull a sharded vocabulary onto one device.
        label_logits = totals.label_logits + jnp.where(labels[..., None] == ids, logits, 0).sum(-1)
        return _Totals(label_logits, jnp.logaddexp(totals.normalisers, jax.nn.logsumexp(logits, axis=-1)))

    zeros = jnp.zeros(labels.shape, jnp.float32)
    totals = tiling.fold(chunk_count, [head], add, _Totals(zeros, zeros + VERY_LOW), labels)
    return totals.label_logits - totals.normalisers, _Residuals(chunk_count, head, labels, totals.normalisers)


def _backward(tiling: Tiling, residuals: _Residuals, upstream: Array) -> tuple[None, HeadInput, None]:
    def d_logits(given: tuple[Array, Array, Array], ids: Array, logits: Array) -> Array:
        labels, normalisers, upstream = (x[..., None] for x in given)
        return upstream * ((labels == ids).astype(jnp.float32) - jnp.exp(logits - normalisers))

    given = (residuals.labels, residuals.normalisers, upstream)
    return None, tiling.gradients(residuals.chunk_count, [residuals.head], d_logits, given), None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _log_probs(tiling: Tiling, chunk_count: Array, head: HeadInput, labels: Array) -> Array:
    log_probs, _ = _forward(tiling, chunk_count, head, labels)
    return log_probs


_log_probs.defvjp(_forward, _backward)
