"""This module runs a vision tower of any kind on a batch's images."""

from collections.abc import Collection
from dataclasses import replace

import jax.numpy as jnp
from flax import nnx
from jax import Array

from tpu_engine.data.images.patches import CHANNELS
from tpu_engine.hardware.sharding import constrain
from tpu_engine.models.dropout import token_seeds
from tpu_engine.models.inputs import AttentionOptions, Context, EncodedImages, Images, Tokens
from tpu_engine.models.layers.attention import Attention
from tpu_engine.models.modules import LayerModule, Linear, Norm, take
from tpu_engine.models.setup import Setup, Weights
from tpu_engine.models.spec.architecture import TOWER
from tpu_engine.models.spec.kernel_choice import tower_kernel
from tpu_engine.models.stack import Carry, LayerStack
from tpu_engine.models.towers.kind import OUTER, Patches


class VisionTower(nnx.Module):
    def __init__(self, setup: Setup, weights: Weights, trained: Collection[str] = ()) -> None:
        kind = setup.arch.vision
        assert kind
        self.kind = kind
        self.mesh = setup.mesh
        self.layers = LayerStack(replace(setup, attention=tower_kernel(setup.attention)), weights, TOWER, trained)
        hidden = setup.arch.hidden
        linear = {name: Linear(setup, weights, OUTER + name, spec.axes) for name, spec in kind.linears(hidden).items()}
        norm = {name: Norm(settings, weights, OUTER + name) for name, settings in kind.norms().items()}
        other = {name: nnx.Param(weights[OUTER + name]) for name in kind.parameters(hidden)}
        self.outer = LayerModule(setup, OUTER, kind.stack.dropout, linear, norm, other)

    def at_tokens(self, images: Images, key: Array | None) -> EncodedImages:
        """Encode the images, and give each of the row's tokens its own place and embeddings."""
        at = jnp.maximum(images.image_at, 0)
        places = jnp.where(images.image_at[..., None] >= 0, take(images.places, at), 0)
        return EncodedImages(places, constrain(take(self(images, key), at), self.mesh, "batch", "length"))

    def __call__(self, images: Images, key: Array | None = None) -> Array:
        """Return the embeddings of the rows' image tokens, [batch, image tokens, levels, hidden]."""
        if self.kind.window is None:
            return self._encode(images, None, key)
        # Sorted by window, a patch's window lies within a fixed distance of it, and a kernel can skip the rest.
        windows = images.places[..., :3] // jnp.array([1, self.kind.window, self.kind.window])
        order = jnp.lexsort(jnp.unstack(windows, axis=-1)[::-1])
        window_numbers = jnp.diff(take(windows, order), axis=1, prepend=-1).any(-1).cumsum(1)
        by_window = images._replace(places=take(images.places, order), patches=take(images.patches, order))
        return take(self._encode(by_window, window_numbers, key), jnp.argsort(order, axis=1))

    def _encode(self, images: Images, window_numbers: Array | None, key: Array | None) -> Array:
        batch, tokens, each, _ = images.patches.shape
        patches = self._patches(images)
        numbers = jnp.repeat(images.places[..., 0], each, axis=1)
        context = Context(
            tokens=Tokens(ids=numbers, positions=jnp.arange(tokens * each)[None], segments=numbers),
            seeds=token_seeds(key, patches.row, patches.column),
            attention=AttentionOptions(causal=False),
            rope_positions=self._rope_positions(patches),
            window_segments=None if window_numbers is None else jnp.repeat(window_numbers, each, axis=1),
        )
        x = constrain(self.kind.embed(self.outer, patches), self.mesh, "batch", "length")
        outputs = [end.x.reshape(batch, tokens, each, -1) for end in self.layers.after_each_group(Carry(x), context)]
        return jnp.stack(self.kind.merge(self.outer, outputs), axis=2)

    def _patches(self, images: Images) -> Patches:
        batch, tokens, each, values = images.patches.shape
        merge = self.kind.processor.merge
        scale, shift = jnp.unstack(images.normalization[..., None], axis=2)
        pixels = images.patches.reshape(batch, tokens * each, CHANNELS, -1) * scale + shift
        _, token_row, token_column, height, width = jnp.unstack(jnp.repeat(images.places, each, axis=1), axis=-1)
        index = jnp.arange(tokens * each)
        return Patches(
            values=pixels.reshape(batch, tokens * each, values),
            row=token_row * merge + index % each // merge,
            column=token_column * merge + index % merge,
            height=height * merge,
            width=width * merge,
        )

    def _rope_positions(self, patches: Patches) -> Array | None:
        rope = next(kind.rope for kind in self.kind.stack.depths if isinstance(kind, Attention))
        if rope is None:
            return None
        axes = [patches.column, patches.row] if self.kind.turns_columns_first else [patches.row, patches.column]
        return jnp.repeat(jnp.stack(axes, axis=-1), len(rope.frequencies) // 2, axis=-1)
