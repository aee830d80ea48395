"""Log-probabilities of the supervised tokens only, so that neither full logits nor a gathered head ever exist.

The outer loop takes a tile of the vocabulary, which is gathered, and whose gradient is scattered, once. The inner loop
takes a chunk of tokens, and ends after the last supervised one.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from tpu_engine.hardware.sharding import constrain, platform, round_up, shards
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.head import Head, head_product, to_logits
from tpu_engine.models.modules import take

# Logits that one device holds at once: enough to keep its matrix unit busy.
LOGITS_A_CHUNK = {"cpu": 2**19, "gpu": 2**28, "tpu": 2**25}
WEIGHTS_A_TILE = {"cpu": 2**20, "gpu": 2**26, "tpu": 2**26}  # A CPU's fits in its cache.
LEAST_CHUNK = 128


class VocabTile(NamedTuple):
    """A part of the head, or all the parts stacked."""

    ids: Array
    weight: Array
    bias: Array | None


class _Totals(NamedTuple):
    """The forward pass's sums over the tiles so far. Both are [devices, tokens]."""

    label_logits: Array
    normalisers: Array  # The log of the sum of the exponentials of the logits.


class _Residuals(NamedTuple):
    """What the forward pass keeps for the backward pass."""

    chunk_count: Array
    tiles: VocabTile
    hidden: Array
    labels: Array
    normalisers: Array


class _TileGradients(NamedTuple):
    """The backward pass's sums over the chunks so far, within one tile."""

    hidden: Array  # [devices, tokens, hidden]
    weight: Array  # [devices, tile, hidden]
    bias: Array | None


@dataclass(frozen=True)
class _ChunkedHead:
    """The static part of the loops: how to cut the tokens into chunks, and how to get a chunk's logits."""

    mesh: Mesh
    chunk_size: int
    cap: float | None
    temperature: float

    def chunk(self, x: Array, index: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(x, index * self.chunk_size, self.chunk_size, 1)

    def with_chunk(self, x: Array, index: Array, chunk: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(x, chunk, index * self.chunk_size, 1)

    def gather(self, tile: VocabTile, like: Array) -> Array:
        return constrain(tile.weight.astype(like.dtype), self.mesh, "vocab", None)

    def product(self, states: Array, weight: Array) -> Array:
        return constrain(head_product(states, weight), self.mesh, "tokens", None, "vocab")

    def logits(self, product: Array, bias: Array | None) -> Array:
        return to_logits(product, bias, self.cap) / self.temperature


def score(model: Decoder, hidden: Array, ids: Array, supervised: Array, temperature: float = 1.0) -> Array:
    """The log-probability of each supervised token, and 0 elsewhere, as [batch, length]."""
    mesh = model.setup.mesh
    predicts_label = _by_device(jnp.roll(supervised, -1, axis=1), mesh)
    labels = _by_device(jnp.roll(ids, -1, axis=1), mesh)
    tiles = _tiles(model.head, mesh)
    held = predicts_label.shape[1]
    chunk_size = min(held, _chunk_size(tiles.ids.shape[1], mesh))
    chunk_count = (predicts_label.sum(axis=1).max() + chunk_size - 1) // chunk_size

    # Each device moves the positions that predict a label to its front.
    order = jnp.argsort(~predicts_label, axis=1, stable=True)
    padded = jnp.pad(order, [(0, 0), (0, round_up(held, chunk_size) - held)])
    head = _ChunkedHead(mesh, chunk_size, model.head.cap, temperature)
    log_probs = _log_probs(head, chunk_count, tiles, take(_by_device(hidden, mesh), padded), take(labels, padded))
    log_probs = jnp.where(predicts_label, take(log_probs, jnp.argsort(order, axis=1)), 0)
    return jnp.roll(_by_row(log_probs, len(ids), mesh), 1, axis=1)


def _by_device(x: Array, mesh: Mesh) -> Array:
    """[batch, length, ...] to [devices, tokens, ...], where each device has the tokens that it already holds."""
    batch, length, *rest = x.shape
    row_shards = shards(mesh, "batch")
    length_shards = shards(mesh, "length")
    x = x.reshape(row_shards, batch // row_shards, length_shards, length // length_shards, *rest).swapaxes(1, 2)
    return constrain(x.reshape(row_shards * length_shards, -1, *rest), mesh, "tokens")


def _by_row(x: Array, batch: int, mesh: Mesh) -> Array:
    """[devices, tokens] back to [batch, length]."""
    row_shards = shards(mesh, "batch")
    return x.reshape(row_shards, shards(mesh, "length"), batch // row_shards, -1).swapaxes(1, 2).reshape(batch, -1)


def _chunk_size(tile_size: int, mesh: Mesh) -> int:
    """The largest power of two of tokens whose logits for a tile a device should hold."""
    most = max(LEAST_CHUNK, LOGITS_A_CHUNK[platform(mesh)] // tile_size)
    return 2 ** (most.bit_length() - 1)


def _tiles(head: Head, mesh: Mesh) -> VocabTile:
    """The head as stacked tiles. Each has a part of every device's share of the vocabulary."""
    weight = head.weight[...]
    vocab = len(weight)
    parts = 1 if vocab % shards(mesh, "vocab") else shards(mesh, "vocab")
    wanted = math.ceil(weight.size / parts / WEIGHTS_A_TILE[platform(mesh)])
    dividing = (n for n in range(1, 4 * wanted) if vocab % (parts * n) == 0)
    count = min(dividing, key=lambda n: abs(math.log(n / wanted)))

    def split(x: Array) -> Array:
        x = x.reshape(parts, count, -1, *x.shape[1:]).swapaxes(0, 1).reshape(count, -1, *x.shape[1:])
        return constrain(x, mesh, None, "vocab", "embed")

    return jax.tree.map(split, VocabTile(jnp.arange(vocab), weight, None if head.bias is None else head.bias[...]))


def _forward(
    head: _ChunkedHead, chunk_count: Array, tiles: VocabTile, hidden: Array, labels: Array
) -> tuple[Array, _Residuals]:
    def over_tile(totals: _Totals, tile: VocabTile) -> tuple[_Totals, None]:
        weight = head.gather(tile, hidden)

        def over_chunk(i: Array, totals: _Totals) -> _Totals:
            logits = head.logits(head.product(head.chunk(hidden, i), weight), tile.bias)  # [devices, chunk, tile]
            is_label = head.chunk(labels, i)[..., None] == tile.ids
            # A masked sum, because a gather would pull a sharded vocabulary onto one device.
            label_logits = head.chunk(totals.label_logits, i) + jnp.where(is_label, logits, 0).sum(-1)
            normalisers = jnp.logaddexp(head.chunk(totals.normalisers, i), jax.nn.logsumexp(logits, axis=-1))
            return _Totals(
                head.with_chunk(totals.label_logits, i, label_logits),
                head.with_chunk(totals.normalisers, i, normalisers),
            )

        return jax.lax.fori_loop(0, chunk_count, over_chunk, totals), None

    zeros = jnp.zeros(labels.shape, jnp.float32)
    totals, _ = jax.lax.scan(over_tile, _Totals(zeros, zeros - 1e30), tiles)
    log_probs = totals.label_logits - totals.normalisers
    return log_probs, _Residuals(chunk_count, tiles, hidden, labels, totals.normalisers)


def _backward(head: _ChunkedHead, kept: _Residuals, upstream: Array) -> tuple[None, VocabTile, Array, None]:
    dtype = kept.hidden.dtype
    mesh = head.mesh
    einsum_in_float32 = partial(jnp.einsum, preferred_element_type=jnp.float32)

    def over_tile(d_hidden: Array, tile: VocabTile) -> tuple[Array, VocabTile]:
        weight = head.gather(tile, kept.hidden)

        def over_chunk(i: Array, sums: _TileGradients) -> _TileGradients:
            states = head.chunk(kept.hidden, i)
            logits, back_through_logits = jax.vjp(head.logits, head.product(states, weight), tile.bias)
            one_hot = (head.chunk(kept.labels, i)[..., None] == tile.ids).astype(jnp.float32)
            probabilities = jnp.exp(logits - head.chunk(kept.normalisers, i)[..., None])
            d_product, d_bias = back_through_logits(head.chunk(upstream, i)[..., None] * (one_hot - probabilities))
            d_product = d_product.astype(dtype)
            d_weight = sums.weight + einsum_in_float32("gtv,gtd->gvd", d_product, states)
            d_states = head.chunk(sums.hidden, i) + einsum_in_float32("gtv,vd->gtd", d_product, weight)
            return _TileGradients(
                hidden=head.with_chunk(sums.hidden, i, d_states),
                weight=constrain(d_weight, mesh, "tokens", "vocab"),
                bias=jax.tree.map(jnp.add, sums.bias, d_bias),
            )

        # Each device sums over its own tokens, and the devices meet once for the tile.
        zeros = constrain(jnp.zeros((len(kept.hidden), *weight.shape)), mesh, "tokens", "vocab")
        start = _TileGradients(d_hidden, zeros, jax.tree.map(jnp.zeros_like, tile.bias))
        sums = jax.lax.fori_loop(0, kept.chunk_count, over_chunk, start)
        d_weight = constrain(sums.weight.astype(dtype).sum(0, dtype=dtype), mesh, "vocab", "embed")
        return sums.hidden, VocabTile(None, d_weight.astype(tile.weight.dtype), sums.bias)  # type: ignore[arg-type]

    d_hidden, d_tiles = jax.lax.scan(over_tile, constrain(jnp.zeros(kept.hidden.shape), mesh, "tokens"), kept.tiles)
    return None, d_tiles, d_hidden.astype(dtype), None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _log_probs(head: _ChunkedHead, chunk_count: Array, tiles: VocabTile, hidden: Array, labels: Array) -> Array:
    """The labels' log-probabilities. JAX cannot differentiate a loop whose length is data, so we write its gradient."""
    log_probs, _ = _forward(head, chunk_count, tiles, hidden, labels)
    return log_probs


_log_probs.defvjp(_forward, _backward)
