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


class _Labels(NamedTuple):
    ids: Array  # [devices, tokens]
    candidates: Array | None  # [devices, tokens, count]


class _Residuals(NamedTuple):
    """The forward pass keeps these for the backward pass."""

    chunk_count: Array
    head: HeadInput
    labels: _Labels
    normalisers: Array


def score(
    model: Decoder,
    hidden: Array,
    ids: Array,
    supervised: Array,
    temperature: float = 1.0,
    candidates: Array | None = None,
) -> Array:
    """Return the log-probability of each supervised token, and 0 elsewhere, as [batch, length].

    `candidates`, [batch, length, count], may list the ids among which a token was drawn, padded with -1. It is then
    scored among those alone.
    """
    mesh = model.setup.mesh
    (tiles,) = vocab_tiles([model.head], mesh)
    tokens = SupervisedTokens(supervised, mesh, logits_per_token=tiles.ids.shape[1])
    tiling = Tiling(mesh, tokens.chunk_size, (model.head.cap,), temperature)
    labels = jax.tree.map(lambda x: tokens.gather(jnp.roll(x, -1, axis=1)), _Labels(ids, candidates))
    return tokens.at_labels(_log_probs(tiling, tokens.chunk_count, HeadInput(tiles, tokens.gather(hidden)), labels))


def _only_candidates(logits: Array, ids: Array, candidates: Array | None) -> Array:
    """Rule out the other ids of a tile, which are in rising order, for each token that lists candidates."""
    if candidates is None:
        return logits
    places = jnp.searchsorted(ids, candidates)
    places = jnp.where(ids.at[places].get(mode="clip") == candidates, places, len(ids))

    def marked(places: Array) -> Array:
        return jnp.zeros(len(ids), bool).at[places].set(True, mode="drop")

    return jnp.where(jax.vmap(jax.vmap(marked))(places) | (candidates[..., :1] < 0), logits, VERY_LOW)


def _forward(tiling: Tiling, chunk_count: Array, head: HeadInput, labels: _Labels) -> tuple[Array, _Residuals]:
    def add(totals: _Totals, labels: _Labels, ids: Array, logits: Array) -> _Totals:
        # This is a masked sum, because a gather would pull a sharded vocabulary onto one device.
        label_logits = totals.label_logits + jnp.where(labels.ids[..., None] == ids, logits, 0).sum(-1)
        normalisers = jax.nn.logsumexp(_only_candidates(logits, ids, labels.candidates), axis=-1)
        return _Totals(label_logits, jnp.logaddexp(totals.normalisers, normalisers))

    zeros = jnp.zeros(labels.ids.shape, jnp.float32)
    totals = tiling.fold(chunk_count, [head], add, _Totals(zeros, zeros + VERY_LOW), labels)
    return totals.label_logits - totals.normalisers, _Residuals(chunk_count, head, labels, totals.normalisers)


def _backward(tiling: Tiling, residuals: _Residuals, upstream: Array) -> tuple[None, HeadInput, None]:
    def d_logits(given: tuple[_Labels, Array, Array], ids: Array, logits: Array) -> Array:
        labels, normalisers, upstream = given
        shares = jnp.exp(_only_candidates(logits, ids, labels.candidates) - normalisers[..., None])
        return upstream[..., None] * ((labels.ids[..., None] == ids).astype(jnp.float32) - shares)

    given = (residuals.labels, residuals.normalisers, upstream)
    return None, tiling.gradients(residuals.chunk_count, [residuals.head], d_logits, given), None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _log_probs(tiling: Tiling, chunk_count: Array, head: HeadInput, labels: _Labels) -> Array:
    log_probs, _ = _forward(tiling, chunk_count, head, labels)
    return log_probs


_log_probs.defvjp(_forward, _backward)
