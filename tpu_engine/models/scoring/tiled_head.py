"""These loops sum over a head's logits at the supervised tokens, without full logits or a gathered head.

The outer loop takes a tile of the vocabulary, which is gathered, and whose gradient is scattered, once. The inner loop
takes a chunk of tokens, and ends after the last supervised one. JAX cannot differentiate a loop whose length is data,
so a caller defines its own gradient, with `Tiling.gradients`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from tpu_engine.hardware.sharding import constrain, platform, round_up, shards
from tpu_engine.models.decoder import Head, head_product, to_logits
from tpu_engine.models.modules import take

# One device holds this many logits at once, which is enough to keep its matrix unit busy.
LOGITS_PER_CHUNK = {"cpu": 2**19, "gpu": 2**28, "tpu": 2**25}
WEIGHTS_PER_TILE = {"cpu": 2**20, "gpu": 2**26, "tpu": 2**26}  # A CPU's tile fits in its cache.
MIN_CHUNK = 128
VERY_LOW = -1e30  # This stands for the log of zero.

T = TypeVar("T")


class VocabTile(NamedTuple):
    """This holds a part of a head's vocabulary, or all the parts stacked."""

    ids: Array
    weight: Array
    bias: Array | None


class HeadInput(NamedTuple):
    """One model's logits are computed from these tiles and hidden states."""

    tiles: VocabTile
    hidden: Array  # [devices, tokens, hidden], as `SupervisedTokens.gather` gives it.


class _TileGradients(NamedTuple):
    """These are the backward pass's sums over the chunks so far, within one tile."""

    hidden: Array  # [devices, tokens, hidden]
    weight: Array  # [devices, tile, hidden]
    bias: Array | None


class SupervisedTokens:
    """This moves the positions that predict a label to the front of each device's tokens, and back."""

    def __init__(self, supervised: Array, mesh: Mesh, logits_per_token: int) -> None:
        self.mesh = mesh
        self.rows = len(supervised)
        self.predicts_label = self._by_device(jnp.roll(supervised, -1, axis=1))
        self.order = jnp.argsort(~self.predicts_label, axis=1, stable=True)
        most = max(MIN_CHUNK, LOGITS_PER_CHUNK[platform(mesh)] // logits_per_token)
        self.chunk_size = min(self.order.shape[1], 2 ** (most.bit_length() - 1))
        self.chunk_count = (self.predicts_label.sum(axis=1).max() + self.chunk_size - 1) // self.chunk_size

    def gather(self, x: Array) -> Array:
        """Rearrange [batch, length, ...] as [devices, tokens, ...], with the supervised first, in whole chunks."""
        held = self.order.shape[1]
        return take(self._by_device(x), jnp.pad(self.order, [(0, 0), (0, round_up(held, self.chunk_size) - held)]))

    def at_labels(self, x: Array) -> Array:
        """Scatter [devices, tokens] to [batch, length], with each value at its label and 0 elsewhere."""
        x = jnp.where(self.predicts_label, take(x, jnp.argsort(self.order, axis=1)), 0)
        row_shards = shards(self.mesh, "batch")
        x = x.reshape(row_shards, shards(self.mesh, "length"), self.rows // row_shards, -1).swapaxes(1, 2)
        return jnp.roll(x.reshape(self.rows, -1), 1, axis=1)

    def _by_device(self, x: Array) -> Array:
        """Reshape [batch, length, ...] to [devices, tokens, ...], so that no token changes its device."""
        batch, length, *rest = x.shape
        row_shards = shards(self.mesh, "batch")
        length_shards = shards(self.mesh, "length")
        x = x.reshape(row_shards, batch // row_shards, length_shards, length // length_shards, *rest).swapaxes(1, 2)
        return constrain(x.reshape(row_shards * length_shards, -1, *rest), self.mesh, "tokens")


def vocab_tiles(heads: Sequence[Head], mesh: Mesh) -> list[VocabTile]:
    """Cut each head into tiles of the ids that all heads have. A tile has a part of every device's share."""
    vocab = min(len(head.weight[...]) for head in heads)
    size = vocab * sum(head.weight[...].shape[1] for head in heads)
    parts = 1 if vocab % shards(mesh, "vocab") else shards(mesh, "vocab")
    wanted = math.ceil(size / parts / WEIGHTS_PER_TILE[platform(mesh)])
    dividing = (n for n in range(1, 4 * wanted) if vocab % (parts * n) == 0)
    count = min(dividing, key=lambda n: abs(math.log(n / wanted)))

    def split(x: Array) -> Array:
        x = x[:vocab].reshape(parts, count, -1, *x.shape[1:]).swapaxes(0, 1).reshape(count, -1, *x.shape[1:])
        return constrain(x, mesh, None, "vocab", "embed")

    def whole(head: Head) -> VocabTile:
        return VocabTile(jnp.arange(vocab), head.weight[...], None if head.bias is None else head.bias[...])

    return [jax.tree.map(split, whole(head)) for head in heads]


@dataclass(frozen=True)
class Tiling:
    """This is the static part of the loops. They go through the logits of one model, or of several side by side."""

    mesh: Mesh
    chunk_size: int
    caps: tuple[float | None, ...]  # Each model's logits have their own soft cap.
    temperature: float

    def fold(
        self, chunk_count: Array, heads: Sequence[HeadInput], update: Callable[..., T], totals: T, given: Any = None
    ) -> T:
        """Return the totals after `update(totals, given, ids, *logits)` on each chunk of each tile.

        `totals` and `given` are trees of [devices, tokens], of which `update` sees a chunk. Each model's logits are
        [devices, chunk, tile], and `ids` are the tile's.
        """

        def over_tile(totals: T, tiles: list[VocabTile]) -> tuple[T, None]:
            gathered = self._gather(tiles, heads)

            def over_chunk(i: Array, totals: T) -> T:
                logits = [self._chunk_logits(number, heads, gathered, i) for number in range(len(heads))]
                updated = update(self._chunk(totals, i), self._chunk(given, i), tiles[0].ids, *logits)
                return self._with_chunk(totals, i, updated)

            return jax.lax.fori_loop(0, chunk_count, over_chunk, totals), None

        totals, _ = jax.lax.scan(over_tile, totals, [head.tiles for head in heads])
        return totals

    def gradients(
        self, chunk_count: Array, heads: Sequence[HeadInput], d_logits: Callable[..., Array], given: Any
    ) -> HeadInput:
        """Return the gradient of the first of `heads`, from that of its logits: `d_logits(given, ids, *logits)`."""
        hidden = heads[0].hidden
        dtype = hidden.dtype
        einsum_in_float32 = partial(jnp.einsum, preferred_element_type=jnp.float32)

        def over_tile(d_hidden: Array, tiles: list[VocabTile]) -> tuple[Array, VocabTile]:
            gathered = self._gather(tiles, heads)
            tile = gathered[0]

            def over_chunk(i: Array, sums: _TileGradients) -> _TileGradients:
                states = self._chunk(hidden, i)
                logits, back = jax.vjp(partial(self._logits, 0), self._product(states, tile.weight), tile.bias)
                others = [self._chunk_logits(number, heads, gathered, i) for number in range(1, len(heads))]
                d_product, d_bias = back(d_logits(self._chunk(given, i), tile.ids, logits, *others))
                d_product = d_product.astype(dtype)
                d_weight = sums.weight + einsum_in_float32("gtv,gtd->gvd", d_product, states)
                d_states = self._chunk(sums.hidden, i) + einsum_in_float32("gtv,vd->gtd", d_product, tile.weight)
                return _TileGradients(
                    hidden=self._with_chunk(sums.hidden, i, d_states),
                    weight=constrain(d_weight, self.mesh, "tokens", "vocab"),
                    bias=jax.tree.map(jnp.add, sums.bias, d_bias),
                )

            # Each device sums over its own tokens, and the devices meet once for the tile.
            zeros = constrain(jnp.zeros((len(hidden), *tile.weight.shape)), self.mesh, "tokens", "vocab")
            start = _TileGradients(d_hidden, zeros, jax.tree.map(jnp.zeros_like, tile.bias))
            sums = jax.lax.fori_loop(0, chunk_count, over_chunk, start)
            d_weight = constrain(sums.weight.astype(dtype).sum(0, dtype=dtype), self.mesh, "vocab", "embed")
            return sums.hidden, VocabTile(None, d_weight.astype(tiles[0].weight.dtype), sums.bias)  # type: ignore[arg-type]

        start = constrain(jnp.zeros(hidden.shape), self.mesh, "tokens")
        d_hidden, d_tiles = jax.lax.scan(over_tile, start, [head.tiles for head in heads])
        return HeadInput(d_tiles, d_hidden.astype(dtype))

    def _chunk(self, tree: T, index: Array) -> T:
        return jax.tree.map(
            lambda x: jax.lax.dynamic_slice_in_dim(x, index * self.chunk_size, self.chunk_size, 1), tree
        )

    def _with_chunk(self, tree: T, index: Array, chunk: T) -> T:
        start = index * self.chunk_size
        return jax.tree.map(lambda x, part: jax.lax.dynamic_update_slice_in_dim(x, part, start, 1), tree, chunk)

    def _gather(self, tiles: list[VocabTile], heads: Sequence[HeadInput]) -> list[VocabTile]:
        return [
            tile._replace(weight=constrain(tile.weight.astype(head.hidden.dtype), self.mesh, "vocab", None))
            for tile, head in zip(tiles, heads, strict=True)
        ]

    def _product(self, states: Array, weight: Array) -> Array:
        return constrain(head_product(states, weight), self.mesh, "tokens", None, "vocab")

    def _logits(self, number: int, product: Array, bias: Array | None) -> Array:
        return to_logits(product, bias, self.caps[number]) / self.temperature

    def _chunk_logits(self, number: int, heads: Sequence[HeadInput], gathered: list[VocabTile], index: Array) -> Array:
        tile = gathered[number]
        return self._logits(number, self._product(self._chunk(heads[number].hidden, index), tile.weight), tile.bias)
