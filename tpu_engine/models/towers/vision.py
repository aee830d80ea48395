"""In Qwen2.5-VL's vision tower a row's images lie end to end, so images of any sizes give the same shapes."""

from collections.abc import Collection

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from tpu_engine.models.dropout import token_seeds
from tpu_engine.models.inputs import AttentionOptions, Context, Images, Tokens
from tpu_engine.models.modules import ACTIVATIONS, Linear, Norm, project, take
from tpu_engine.models.positions import count_within
from tpu_engine.models.setup import Setup, Weights
from tpu_engine.models.spec.architecture import TOWER
from tpu_engine.models.stack import Carry, LayerStack


class VisionTower(nnx.Module):
    def __init__(self, setup: Setup, weights: Weights, trained: Collection[str]) -> None:
        assert setup.arch.vision
        self.vision = setup.arch.vision
        self.dtype = setup.dtype
        self.embed = nnx.Param(weights["vision.embed.weight"])
        self.layers = LayerStack(setup, weights, TOWER, trained)
        self.norm = Norm(self.vision.tower, weights, "vision.norm")
        self.up = Linear(setup, weights, "vision.up", ("mlp", "embed"))
        self.down = Linear(setup, weights, "vision.down", ("embed", "mlp"))

    def insert_images(self, x: Array, tokens: Tokens, images: Images, key: Array | None) -> Array:
        """Return the embeddings `x`, with the encoded images in their tokens' places."""
        is_image = tokens.ids == self.vision.image_id
        return jnp.where(is_image[..., None], _at_image_tokens(self.encode(images, key), is_image), x)

    def rope_positions(self, tokens: Tokens, images: Images) -> Array:
        """Return the decoder's position in time, height or width for each RoPE pair, as [batch, length, pairs].

        An image's tokens share one start, and the text goes on after the image's longer side.
        """
        is_image = tokens.ids == self.vision.image_id
        places = jnp.where(is_image[..., None], _at_image_tokens(images.places, is_image), 0)
        number, row, column = jnp.unstack(places, axis=-1)
        ends_image = number != jnp.pad(number[:, 1:], [(0, 0), (0, 1)])
        image_steps = jnp.where(ends_image, jnp.maximum(row, column) + 1, 0)
        steps = jnp.where(is_image, image_steps, 1)
        start = count_within(steps, tokens.positions) - steps
        by_axis = jnp.stack([start, start + row, start + column], axis=-1)
        return by_axis[..., np.repeat(range(3), self.vision.sections)]

    def encode(self, images: Images, key: Array | None) -> Array:
        """Return an embedding for each image token, [batch, image tokens, hidden]."""
        vision = self.vision
        batch, count, patches_per_token, _ = images.patches.shape
        # Sorted by window, a patch's window lies within a fixed distance of it, and a kernel can skip the rest.
        windows = images.places // jnp.array([1, vision.window, vision.window])
        order = jnp.lexsort(jnp.unstack(windows, axis=-1)[::-1])
        window_numbers = jnp.diff(take(windows, order), axis=1, prepend=-1).any(-1).cumsum(1)
        context = self._patch_context(take(images.places, order), window_numbers, key)

        patches = take(images.patches, order).reshape(batch, count * patches_per_token, -1)
        x = project(patches.astype(self.dtype), self.embed[...].reshape(vision.tower.hidden, -1))
        x = self.layers(Carry(x), context).x
        merged = self.norm(x).reshape(batch, count, -1)
        embeddings = self.down(ACTIVATIONS["gelu"](self.up(merged)))
        return take(embeddings, jnp.argsort(order, axis=1))

    def _patch_context(self, places: Array, window_numbers: Array, key: Array | None) -> Context:
        """Build the tower's context, which has an entry for each patch, from the tokens' places and windows."""
        merge = self.vision.merge
        patches_per_token = merge**2
        image, token_row, token_column = jnp.unstack(jnp.repeat(places, patches_per_token, axis=1), axis=-1)
        index = jnp.arange(image.shape[1])[None]
        row = token_row * merge + index % patches_per_token // merge
        column = token_column * merge + index % merge
        return Context(
            tokens=Tokens(ids=image, positions=index, segments=image),
            seeds=token_seeds(key, row, column),
            attention=AttentionOptions(causal=False),
            rope_positions=jnp.repeat(jnp.stack([row, column], axis=-1), self.vision.head_dim // 4, axis=-1),
            window_segments=jnp.repeat(window_numbers, patches_per_token, axis=1),
        )


def _at_image_tokens(values: Array, is_image: Array) -> Array:
    """Spread [batch, image tokens, ...] over [batch, length, ...]. What other tokens get has no meaning."""
    return take(values, jnp.maximum(is_image.cumsum(1) - 1, 0))
