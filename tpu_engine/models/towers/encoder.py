"""For T5's encoder, an example is one run of tokens: the source, the decoder's start token, and the target.

So rows pack, shard, score and sample as any others do. Each stack takes its own tokens out of the row.
"""

from collections.abc import Collection
from functools import partial

import jax.numpy as jnp
from flax import nnx
from jax import Array

from tpu_engine.models.cache import ENCODER_ENTRY
from tpu_engine.models.dropout import dropout
from tpu_engine.models.inputs import AttentionOptions, Cache, Context, EncodedSource, Tokens
from tpu_engine.models.kernels.kv_cache import every_slot
from tpu_engine.models.modules import Norm, dropout_rates, take
from tpu_engine.models.positions import bucket_bias, count_within
from tpu_engine.models.setup import Setup, Weights
from tpu_engine.models.spec.architecture import ENCODER
from tpu_engine.models.stack import Carry, LayerStack


class SourceEncoder(nnx.Module):
    def __init__(self, setup: Setup, weights: Weights, trained: Collection[str]) -> None:
        assert setup.arch.encoder
        self.settings = setup.arch.encoder
        self.rates = dropout_rates(setup, self.settings.stack)
        self.layers = LayerStack(setup, weights, ENCODER, trained)
        self.norm = Norm(self.settings.stack, weights, "encoder.norm")
        self.distances = nnx.Param(weights["encoder.distances.weight"])
        self.decoder_distances = nnx.Param(weights["distances.weight"])

    def __call__(self, x: Array, context: Context, cache: Cache | None) -> tuple[Array, Context, Cache | None]:
        """Encode the source in whole rows. Return the decoder's input, its context with that source, and the cache."""
        source_places, target_places = context.tokens.sides or self._sides_in_place(context.tokens)
        if cache is not None:
            in_source = (source_places >= 0) & (context.tokens.segments > 0)
            is_source = cache[ENCODER_ENTRY]["is_source"].at[0, :, : x.shape[1]].set(in_source)
            cache = cache | {ENCODER_ENTRY: {"is_source": is_source}}
        source = self._encode(take(x, source_places), _side(context, source_places))
        target = _side(context, target_places)
        target = target._replace(attention=self._decoder_options(target.tokens), source=source)
        return take(x, target_places), target, cache

    def context_from_cache(self, context: Context, cache: Cache) -> Context:
        """Return the context for more tokens of the target."""
        is_source = cache[ENCODER_ENTRY]["is_source"][0]  # [batch, slots]
        slots = every_slot(is_source.shape[1])
        source = EncodedSource(slots._replace(segments=is_source))
        return context._replace(attention=self._decoder_options(slots._replace(segments=~is_source)), source=source)

    def _decoder_options(self, target: Tokens) -> AttentionOptions:
        bias = partial(bucket_bias, self.settings, self.decoder_distances[...], causal=True)
        return AttentionOptions(keys=target, bias=bias)

    def _sides_in_place(self, tokens: Tokens) -> tuple[Array, Array]:
        """Index the source and the target where `Tokens.sides` is missing.

        Both stacks then pass over the whole row, each with gaps where the other's tokens are.
        """
        in_source = count_within(tokens.ids == self.settings.start_id, tokens.positions) == 0
        places = jnp.arange(tokens.ids.shape[1])
        return jnp.where(in_source, places, -1), jnp.where(in_source, -1, places)

    def _encode(self, x: Array, context: Context) -> EncodedSource:
        bias = partial(bucket_bias, self.settings, self.distances[...], causal=False)
        x = self.layers(Carry(x), context._replace(attention=AttentionOptions(causal=False, bias=bias))).x
        x = dropout(self.norm(x), self.rates.final, context.seeds, "encoder")
        return EncodedSource(context.tokens, x, context.seeds)


def _side(whole: Context, places: Array) -> Context:
    """Return the context of the tokens at `places` alone."""
    positions = jnp.arange(places.shape[1])[None]  # Only distances count, so one row serves all, and so does its bias.
    segments = jnp.where(places >= 0, take(whole.tokens.segments, places), 0)
    seeds = None if whole.seeds is None else take(whole.seeds, places)
    return Context(Tokens(places, positions, segments), seeds)


def scatter_to_rows(hidden: Array, tokens: Tokens) -> Array:
    """Put the decoder's output back at its tokens' indices in the row."""
    if not tokens.sides:
        return hidden
    _, target_places = tokens.sides
    batch, length = tokens.ids.shape
    rows = jnp.arange(batch)[:, None]
    columns = jnp.where(target_places < 0, length, target_places)
    return jnp.zeros((batch, length, hidden.shape[2]), hidden.dtype).at[rows, columns].set(hidden, mode="drop")
