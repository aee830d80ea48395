"""Every family runs on this one decoder. An `Architecture` drives it, and it never sees a `model_type`."""

from collections.abc import Collection
from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from tpu_engine.hardware.sharding import constrain, is_for_decoding
from tpu_engine.models import streams
from tpu_engine.models.dropout import dropout, token_seeds
from tpu_engine.models.inputs import Cache, Context, EncodedImages, Images, Tokens
from tpu_engine.models.kernels import cpu
from tpu_engine.models.modules import (
    Embedding,
    Linear,
    Norm,
    dropout_rates,
    optional,
    project_weight,
    soft_cap,
    unit_rms,
)
from tpu_engine.models.setup import Setup, Weights
from tpu_engine.models.spec.architecture import STACKED
from tpu_engine.models.spec.weight_specs import is_vision
from tpu_engine.models.stack import Carry, LayerStack
from tpu_engine.models.towers import image_tokens
from tpu_engine.models.towers.encoder import SourceEncoder, scatter_to_rows
from tpu_engine.models.towers.vision import VisionTower


class PerLayerEmbedder(nnx.Module):
    """This module gives each token a short vector for every layer, as Gemma 4's small models need."""

    def __init__(self, setup: Setup, weights: Weights) -> None:
        self.setup = setup
        self.table = nnx.Param(weights["per_layer.embed.weight"])
        self.project = Linear(setup, weights, "per_layer.project", (None, "embed"))
        self.norm = Norm(setup.arch, weights, "per_layer.norm")

    def __call__(self, ids: Array, is_stand_in: Array, embedded: Array, seeds: Array | None) -> Array:
        """Return [batch, length, layers, width], from the token's row of the table and its ordinary embedding.

        The padding's id stands in for an image's tokens. As in PyTorch, they do not train its row.
        """
        arch = self.setup.arch
        mesh = self.setup.mesh
        assert arch.per_layer
        shape = (*ids.shape, len(arch.layers), arch.per_layer.width)
        # The table is half of the model. So it stays where it is: each device looks up its own columns for all tokens.
        rows = constrain(self.table[...][constrain(ids, mesh)].astype(embedded.dtype), mesh, None, None, "embed")
        looked_up = constrain(rows, mesh, "batch", "length").reshape(shape) * arch.per_layer.width**0.5
        looked_up = jnp.where(is_stand_in[..., None, None], jax.lax.stop_gradient(looked_up), looked_up)
        projected = self.norm((self.project(embedded, seeds) * arch.hidden**-0.5).reshape(shape))
        return (projected + looked_up) * 0.5**0.5


class Head(nnx.Module):
    """The head turns hidden states into float32 logits, or into a reward model's score.

    It is meant for a few positions at a time. The scorer works in tiles instead.
    """

    def __init__(self, setup: Setup, weights: Weights) -> None:
        arch = setup.arch
        self.setup = setup
        self.weight = nnx.Param(weights[f"{arch.head}.weight"])
        self.bias = None if arch.scores else optional(weights, "head.bias")
        self.cap = None if arch.scores else arch.logit_cap

    def __call__(self, hidden: Array) -> Array:
        mesh = self.setup.mesh
        weight = self.weight[...].astype(self.setup.dtype)
        if cpu.has_few_rows(hidden, mesh):
            product = cpu.project_few_rows(hidden, weight, jnp.float32)
        elif is_for_decoding(mesh):
            product = project_weight(hidden, weight, ("vocab", "embed"), mesh, jnp.float32)
        else:
            product = head_product(hidden, constrain(weight, mesh, "vocab", None))
        return to_logits(product, None if self.bias is None else self.bias[...], self.cap)


def head_product(hidden: Array, weight: Array) -> Array:
    """Multiply states, [..., hidden], by the head's weight or a tile of it, [vocab, hidden]."""
    return jnp.einsum("...d,vd->...v", hidden, weight, preferred_element_type=jnp.float32)


def to_logits(product: Array, bias: Array | None, cap: float | None) -> Array:
    """Add the bias to the head's product and cap it. The scorer differentiates this alone, a tile at a time."""
    return soft_cap(product if bias is None else product + bias, cap)


class Decoder(nnx.Module):
    """A decoder is a model with its weights. It is cheap to build: make one inside the compiled function.

    `trained` names the weights whose gradient is taken. Any other has a gradient too, but a slow one.
    """

    def __init__(self, setup: Setup, weights: Weights, trained: Collection[str] = ()) -> None:
        arch = setup.arch
        self.setup = setup
        self.embed = Embedding(setup, weights, "embed")
        self.positions = Embedding(setup, weights, "positions") if arch.max_positions else None
        self.project_in = Linear(setup, weights, "project_in", ("embed", None)) if arch.embed_dim else None
        self.tower = VisionTower(setup, weights, trained) if any(map(is_vision, weights)) else None
        self.encoder = SourceEncoder(setup, weights, trained) if arch.encoder else None
        self.per_layer = PerLayerEmbedder(setup, weights) if arch.per_layer else None
        self.layers = LayerStack(setup, weights, STACKED, trained)
        final = replace(arch, norm="rms") if arch.plain_final_norm else arch
        self.norm = Norm(final, weights, "norm") if arch.final_norm else None
        self.head_gates = nnx.Dict({name: Linear(setup, weights, name, x.axes) for name, x in arch.head_gates.items()})
        self.project_out = Linear(setup, weights, "project_out", (None, "embed")) if arch.embed_dim else None
        self.head = Head(setup, weights)

    def __call__(self, tokens: Tokens, key: Array | None = None) -> Array:
        """Return the final hidden states, [batch, length, hidden]. A `key` turns dropout on."""
        return self._run(tokens, key).x

    def with_cache(self, tokens: Tokens, cache: Cache, has_source: bool = False) -> tuple[Array, Cache]:
        """Continue each row from its cache, and return the hidden states with the cache after them.

        Padding follows a row's tokens, and changes no state. An encoder needs its whole source at once, in an empty
        cache: `has_source` says that these rows begin with it.
        """
        end = self._run(tokens, None, cache=cache, has_source=has_source)
        assert end.cache is not None
        return end.x, end.cache

    def with_penalty(self, tokens: Tokens, key: Array | None) -> tuple[Array, Array]:
        """Return the hidden states, and what the layers add to each token's loss, such as for balancing experts."""
        depths = self.setup.arch.depths
        shapes = {kind: kind.statistics_shape() for kind in depths}
        zeros = {kind.name: jnp.zeros(tokens.ids.shape + shape) for kind, shape in shapes.items() if shape is not None}
        end = self._run(tokens, key, statistics=zeros)
        penalty = jnp.zeros(tokens.ids.shape)
        for kind in depths:
            if end.statistics and kind.name in end.statistics:
                penalty += kind.penalty(end.statistics[kind.name] / len(depths[kind]), tokens)
        return end.x, penalty

    def _run(
        self,
        tokens: Tokens,
        key: Array | None,
        cache: Cache | None = None,
        statistics: dict[str, Array] | None = None,
        has_source: bool = True,
    ) -> Carry:
        arch = self.setup.arch
        rates = dropout_rates(self.setup, arch)
        assert arch.vision or tokens.images is None
        context = Context(tokens, token_seeds(key, tokens.ids, tokens.positions))
        x = self._embed(tokens, context.seeds)
        ids = tokens.ids
        if arch.vision:
            images = self._encoded(tokens, key)
            context, cache = image_tokens.with_positions(arch.vision, images, context, cache)
            if images:
                x, ids, context = image_tokens.insert(arch.vision, images, x, context)
        if self.per_layer is not None:
            context = context._replace(per_layer_inputs=self.per_layer(ids, ids != tokens.ids, x, context.seeds))
        x = dropout(x, rates.embedding, context.seeds, "embed")
        if self.encoder is not None and has_source:
            x, context, cache = self.encoder(x, context, cache)
        elif self.encoder is not None:
            assert cache is not None
            context = self.encoder.context_from_cache(context, cache)

        if arch.streams:
            x = jnp.repeat(x[:, :, None], arch.streams.number, axis=2)
        end = self.layers(Carry(x, cache, statistics), context)

        x = end.x if self.norm is None else self.norm(end.x)
        if arch.streams:
            x = streams.read(self.head_gates, "final", x, context.seeds)
        x = dropout(x, rates.final, context.seeds, "final")
        x = scatter_to_rows(x * arch.output_scale, tokens)
        if self.project_out is not None:
            x = self.project_out(x, context.seeds)
        return end._replace(x=x)

    def _encoded(self, tokens: Tokens, key: Array | None) -> EncodedImages | None:
        """Run the tower on the rows' images, unless the sampling engine has done that."""
        if not isinstance(tokens.images, Images):
            return tokens.images
        assert self.tower is not None
        return self.tower.at_tokens(tokens.images, key)

    def _embed(self, tokens: Tokens, seeds: Array | None) -> Array:
        arch = self.setup.arch
        x = self.embed(tokens.ids) * arch.embed_scale
        if arch.normed_embedding:
            x = unit_rms(x, arch.norm_eps).astype(x.dtype)
        if self.project_in is not None:
            x = self.project_in(x, seeds)
        if self.positions is not None:  # Only padding lies past the last position.
            x += self.positions(jnp.minimum(tokens.positions, arch.max_positions - 1) + arch.position_offset)
        return x
