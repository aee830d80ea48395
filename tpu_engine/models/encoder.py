"""T5's encoder. An example is one run of tokens: the source, the decoder's start token, and the target.

So rows pack, shard, score and sample as any others do. Both stacks pass over the whole row, each masked to its part.
"""

from functools import partial

import jax.numpy as jnp
from flax import nnx
from jax import Array

from tpu_engine.models.architecture import ENCODER
from tpu_engine.models.attention import Rules, Tokens
from tpu_engine.models.blocks import Block, Context, State, View, run_stack
from tpu_engine.models.cache import Cache
from tpu_engine.models.dropout import dropout
from tpu_engine.models.layers import Norm, Setup, Weights
from tpu_engine.models.positions import bucket_bias, count_within


class SourceEncoder(nnx.Module):
    def __init__(self, setup: Setup, weights: Weights) -> None:
        assert setup.arch.encoder
        self.settings = setup.arch.encoder
        self.blocks, self.norm = Block(setup, weights, ENCODER), Norm(setup.arch, weights, "encoder.norm")
        self.distances = nnx.Param(weights["encoder.distances.weight"])
        self.decoder_distances = nnx.Param(weights["distances.weight"])

    def __call__(self, x: Array, context: Context, cache: Cache | None) -> tuple[Context, Cache | None]:
        """The decoder's context, with the source to attend to."""
        tokens, slots, encoded = context.view.tokens, context.view.rules.keys, None
        if cache is not None and cache.source is not None and slots:  # One more token of the target.
            source, target = (slots._replace(segments=cache.source[0, :, 0, :, 0] == side) for side in (True, False))
        else:
            in_source = count_within(tokens.ids == self.settings.start_id, tokens.positions) == 0
            if cache is not None and cache.source is not None:
                cache = cache._replace(source=cache.source.at[0, :, 0, : x.shape[1], 0].set(in_source))
            # Only distances count, so one row of positions serves all rows, and so does its bias.
            places = jnp.arange(x.shape[1])[None]
            source, target = (Tokens(tokens.ids, places, tokens.segments * (in_source == s)) for s in (True, False))
            tokens, encoded = target, self.encode(x, source, context.seeds)
        bias = partial(bucket_bias, self.settings, self.decoder_distances[...], True)
        view, cross = View(tokens, Rules(keys=target, bias=bias)), View(tokens, Rules(causal=False, keys=source))
        return context._replace(view=view, cross=cross, encoded=encoded), cache

    def encode(self, x: Array, source: Tokens, seeds: Array | None) -> Array:
        rules = Rules(causal=False, bias=partial(bucket_bias, self.settings, self.distances[...], False))
        x = run_stack(self.blocks, State(x), Context(View(source, rules), seeds)).x
        return dropout(self.norm(x), self.blocks.rates.final, seeds, "encoder")
