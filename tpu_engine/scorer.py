"""Log-probabilities of the supervised tokens only, so that neither full logits nor a gathered head ever exist.

The outer loop takes a tile of the vocabulary, which is gathered, and whose gradient is scattered, once. The inner loop
takes a chunk of tokens, and ends after the last supervised one.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from tpu_engine.models.decoder import Decoder, Head
from tpu_engine.models.modules import soft_cap, take
from tpu_engine.sharding import constrain, platform, shards

# Logits that one device holds at once: enough to keep its matrix unit busy.
LOGITS_A_CHUNK = {"cpu": 2**19, "gpu": 2**28, "tpu": 2**25}
WEIGHTS_A_TILE = {"cpu": 2**20, "gpu": 2**26, "tpu": 2**26}  # A CPU's fits in its cache.
LEAST_CHUNK = 128


class Tile(NamedTuple):
    ids: Array
    weight: Array
    bias: Array | None


@dataclass(frozen=True)
class Loop:
    mesh: Mesh
    chunk: int
    cap: float | None
    temperature: float

    def part(self, i: Array, *arrays: Array) -> list[Array]:
        return [jax.lax.dynamic_slice_in_dim(x, i * self.chunk, self.chunk, 1) for x in arrays]

    def put(self, i: Array, whole: Array, part: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(whole, part, i * self.chunk, 1)

    def product(self, states: Array, weight: Array) -> Array:
        found = jnp.einsum("gtd,vd->gtv", states, weight, preferred_element_type=jnp.float32)
        return constrain(found, self.mesh, "tokens", None, "vocab")

    def logits(self, product: Array, bias: Array | None) -> Array:
        return soft_cap(product if bias is None else product + bias, self.cap) / self.temperature


def score(model: Decoder, hidden: Array, ids: Array, supervised: Array, temperature: float = 1.0) -> Array:
    """[batch, length]: at each supervised token its log-probability, and 0 elsewhere."""
    mesh, (batch, length) = model.setup.mesh, ids.shape
    rows, spans = shards(mesh, "batch"), shards(mesh, "length")

    def by_device(x: Array) -> Array:
        x = x.reshape(rows, batch // rows, spans, length // spans, *x.shape[2:]).swapaxes(1, 2)
        return constrain(x.reshape(rows * spans, -1, *x.shape[4:]), mesh, "tokens")

    # Each device moves the positions that predict a label to its front.
    wanted, labels = by_device(jnp.roll(supervised, -1, axis=1)), by_device(jnp.roll(ids, -1, axis=1))
    tiles, held = _tiles(model.head, mesh), wanted.shape[1]
    chunk = min(held, 1 << max(LEAST_CHUNK, LOGITS_A_CHUNK[platform(mesh)] // tiles.ids.shape[1]).bit_length() - 1)
    order = jnp.argsort(~wanted, axis=1, stable=True)
    padded = jnp.pad(order, [(0, 0), (0, -held % chunk)])
    loop, chunks = Loop(mesh, chunk, model.head.cap, temperature), -(-wanted.sum(axis=1).max() // chunk)
    found = _log_probs(loop, chunks, tiles, take(by_device(hidden), padded), take(labels, padded))
    found = jnp.where(wanted, take(found, jnp.argsort(order, axis=1)), 0)
    found = found.reshape(rows, spans, batch // rows, -1).swapaxes(1, 2).reshape(batch, length)
    return jnp.roll(found, 1, axis=1)


def _tiles(head: Head, mesh: Mesh) -> Tile:
    """Stacked. Each has a part of every device's share of the vocabulary."""
    weight = head.weight[...]
    parts = 1 if len(weight) % shards(mesh, "vocab") else shards(mesh, "vocab")
    wanted = math.ceil(weight.size / parts / WEIGHTS_A_TILE[platform(mesh)])
    counts = (n for n in range(1, 4 * wanted) if len(weight) % (parts * n) == 0)
    count = min(counts, key=lambda n: abs(math.log(n / wanted)))

    def split(x: Array) -> Array:
        x = x.reshape(parts, count, -1, *x.shape[1:]).swapaxes(0, 1).reshape(count, -1, *x.shape[1:])
        return constrain(x, mesh, None, "vocab", "embed")

    return jax.tree.map(split, Tile(jnp.arange(len(weight)), weight, None if head.bias is None else head.bias[...]))


def _forward(loop: Loop, chunks: Array, tiles: Tile, hidden: Array, labels: Array) -> tuple[Array, Any]:
    def over_tile(totals: tuple[Array, Array], tile: Tile) -> tuple[tuple[Array, Array], None]:
        weight = constrain(tile.weight.astype(hidden.dtype), loop.mesh, "vocab", None)

        def over_chunk(i: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
            states, wanted, chosen, norm = loop.part(i, hidden, labels, *totals)
            logits = loop.logits(loop.product(states, weight), tile.bias)
            # A masked sum, because a gather would pull a sharded vocabulary onto one device.
            chosen += jnp.where(wanted[..., None] == tile.ids, logits, 0).sum(-1)
            norm = jnp.logaddexp(norm, jax.nn.logsumexp(logits, axis=-1))
            return loop.put(i, totals[0], chosen), loop.put(i, totals[1], norm)

        return jax.lax.fori_loop(0, chunks, over_chunk, totals), None

    zeros = jnp.zeros(labels.shape, jnp.float32)
    (chosen, norm), _ = jax.lax.scan(over_tile, (zeros, zeros - 1e30), tiles)
    return chosen - norm, (chunks, tiles, hidden, labels, norm)


def _backward(loop: Loop, kept: Any, upstream: Array) -> tuple[Any, ...]:
    chunks, tiles, hidden, labels, norms = kept
    exact = partial(jnp.einsum, preferred_element_type=jnp.float32)

    def over_tile(d_hidden: Array, tile: Tile) -> tuple[Array, Tile]:
        weight = constrain(tile.weight.astype(hidden.dtype), loop.mesh, "vocab", None)

        def over_chunk(i: Array, totals: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
            states, wanted, norm, slope, d_states = loop.part(i, hidden, labels, norms, upstream, totals[0])
            logits, back = jax.vjp(loop.logits, loop.product(states, weight), tile.bias)
            d_product, d_bias = back(
                slope[..., None] * ((wanted[..., None] == tile.ids) - jnp.exp(logits - norm[..., None]))
            )
            d_product = d_product.astype(hidden.dtype)
            d_weight = constrain(totals[1] + exact("gtv,gtd->gvd", d_product, states), loop.mesh, "tokens", "vocab")
            d_states += exact("gtv,vd->gtd", d_product, weight)
            return loop.put(i, totals[0], d_states), d_weight, jax.tree.map(jnp.add, totals[2], d_bias)

        # Each device sums over its own tokens, and the devices meet once for the tile.
        own = constrain(jnp.zeros((len(hidden), *weight.shape)), loop.mesh, "tokens", "vocab")
        start = d_hidden, own, jax.tree.map(jnp.zeros_like, tile.bias)
        d_hidden, own, d_bias = jax.lax.fori_loop(0, chunks, over_chunk, start)
        d_weight = constrain(own.astype(hidden.dtype).sum(0, dtype=hidden.dtype), loop.mesh, "vocab", "embed")
        return d_hidden, Tile(None, d_weight.astype(tile.weight.dtype), d_bias)  # type: ignore[arg-type]

    d_hidden, d_tiles = jax.lax.scan(over_tile, constrain(jnp.zeros(hidden.shape), loop.mesh, "tokens"), tiles)
    return None, d_tiles, d_hidden.astype(hidden.dtype), None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _log_probs(loop: Loop, chunks: Array, tiles: Tile, hidden: Array, labels: Array) -> Array:
    """JAX cannot differentiate a loop whose length is data, so the backward loop is written out."""
    return _forward(loop, chunks, tiles, hidden, labels)[0]


_log_probs.defvjp(_forward, _backward)
