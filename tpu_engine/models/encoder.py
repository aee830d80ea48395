"""T5's encoder. An example is one run of tokens: the source, the decoder's start token, and the target.

So rows pack, shard, score and sample as any others do. Each stack takes its own tokens out of the row.
"""

from functools import partial

import jax.numpy as jnp
from flax import nnx
from jax import Array

from tpu_engine.models.architecture import ENCODER
from tpu_engine.models.attention_kernels import Rules, Tokens
from tpu_engine.models.cache import Cache
from tpu_engine.models.dropout import dropout
from tpu_engine.models.modules import Norm, Setup, Weights, take
from tpu_engine.models.positions import bucket_bias, count_within
from tpu_engine.models.stack import Block, Context, State, View, run_stack


class SourceEncoder(nnx.Module):
    def __init__(self, setup: Setup, weights: Weights) -> None:
        assert setup.arch.encoder
        self.settings = setup.arch.encoder
        self.blocks, self.norm = Block(setup, weights, ENCODER), Norm(setup.arch, weights, "encoder.norm")
        self.distances = nnx.Param(weights["encoder.distances.weight"])
        self.decoder_distances = nnx.Param(weights["distances.weight"])

    def __call__(self, x: Array, context: Context, cache: Cache | None) -> tuple[Array, Context, Cache | None]:
        """The decoder's input, and its context with the source to attend to."""
        (tokens, rules, _), seeds, encoded, source_seeds = context.view, context.seeds, None, None
        if cache is not None and cache.source is not None and (slots := rules.keys):  # One more token of the target.
            source, target = (slots._replace(segments=cache.source[0, :, 0, :, 0] == side) for side in (True, False))
        else:
            sides = tokens.sides or self._in_place(tokens)
            if cache is not None and cache.source is not None:
                cache = cache._replace(source=cache.source.at[0, :, 0, : x.shape[1], 0].set(sides[0] >= 0))
            (read, source, source_seeds), (x, target, seeds) = (_side(x, tokens, seeds, places) for places in sides)
            tokens, encoded = target, self.encode(read, source, source_seeds)
        bias = partial(bucket_bias, self.settings, self.decoder_distances[...], True)
        cross = View(tokens, Rules(causal=False, keys=source, key_seeds=source_seeds))
        return x, Context(View(tokens, Rules(keys=target, bias=bias)), seeds, None, cross, encoded), cache

    def _in_place(self, tokens: Tokens) -> tuple[Array, Array]:
        """Without `Tokens.sides`, both stacks pass over the whole row, each with gaps where the other's tokens are."""
        in_source = count_within(tokens.ids == self.settings.start_id, tokens.positions) == 0
        places = jnp.arange(tokens.ids.shape[1])
        return jnp.where(in_source, places, -1), jnp.where(in_source, -1, places)

    def encode(self, x: Array, source: Tokens, seeds: Array | None) -> Array:
        rules = Rules(causal=False, bias=partial(bucket_bias, self.settings, self.distances[...], False))
        x = run_stack(self.blocks, State(x), Context(View(source, rules), seeds)).x
        return dropout(self.norm(x), self.blocks.rates.final, seeds, "encoder")


def _side(x: Array, tokens: Tokens, seeds: Array | None, places: Array) -> tuple[Array, Tokens, Array | None]:
    # Only distances count, so one row of positions serves all rows, and so does its bias.
    positions, segments = jnp.arange(places.shape[1])[None], take(tokens.segments, places) * (places >= 0)
    return take(x, places), Tokens(places, positions, segments), None if seeds is None else take(seeds, places)


def put_back(hidden: Array, tokens: Tokens) -> Array:
    """The decoder's output, in its tokens' places in the row."""
    if not tokens.sides:
        return hidden
    places, (batch, length) = tokens.sides[1], tokens.ids.shape
    where = jnp.arange(batch)[:, None], jnp.where(places < 0, length, places)
    return jnp.zeros((batch, length, hidden.shape[2]), hidden.dtype).at[where].set(hidden, mode="drop")
