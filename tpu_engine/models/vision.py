"""Qwen2.5-VL's vision tower. A row's images lie end to end, so images of any sizes give the same shapes."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from tpu_engine.models.architecture import TOWER
from tpu_engine.models.attention_kernels import Images, Rules, Tokens
from tpu_engine.models.dropout import token_seeds
from tpu_engine.models.modules import ACTIVATIONS, Linear, Norm, Setup, Weights, project, take
from tpu_engine.models.positions import count_within, rotation
from tpu_engine.models.stack import Block, Context, State, View, run_stack


class Tower(nnx.Module):
    def __init__(self, setup: Setup, weights: Weights) -> None:
        assert setup.arch.vision
        self.vision, self.dtype = setup.arch.vision, setup.dtype
        self.embed, self.blocks = nnx.Param(weights["vision.embed.weight"]), Block(setup, weights, TOWER)
        self.norm = Norm(self.vision.tower, weights, "vision.norm")
        self.up, self.down = Linear(setup, weights, "vision.up"), Linear(setup, weights, "vision.down")

    def __call__(self, x: Array, tokens: Tokens, images: Images, key: Array | None) -> tuple[Array, Array]:
        """The embeddings `x` with the images in their tokens' places, and a position for each RoPE pair."""
        is_image = tokens.ids == self.vision.image_id
        slot = jnp.maximum(is_image.cumsum(1) - 1, 0)
        x = jnp.where(is_image[..., None], take(self.see(images, key), slot), x)

        # An image's tokens share one start, and the text goes on after the image's longer side.
        number, row, column = jnp.unstack(take(images.places, slot) * is_image[..., None], axis=-1)
        is_last = number != jnp.pad(number[:, 1:], [(0, 0), (0, 1)])
        steps = jnp.where(is_image, is_last * (jnp.maximum(row, column) + 1), 1)
        start = count_within(steps, tokens.positions) - steps
        axes = jnp.stack([start, start + row, start + column], axis=-1)
        return x, axes[..., np.repeat(range(3), self.vision.sections)]

    def see(self, images: Images, key: Array | None) -> Array:
        """[batch, image tokens, hidden]"""
        vision, (batch, count, each, _) = self.vision, images.patches.shape
        assert vision.tower.rope
        # Sorted by window, a patch's window lies within a fixed distance of it, and a kernel can skip the rest.
        windows = images.places // jnp.array([1, vision.window, vision.window])
        order = jnp.lexsort(jnp.unstack(windows, axis=-1)[::-1])
        patches, places, windows = (take(x, order) for x in (images.patches, images.places, windows))
        window = jnp.diff(windows, axis=1, prepend=-1).any(-1).cumsum(1)

        number, row, column, window = (jnp.repeat(x, each, axis=1) for x in (*jnp.unstack(places, axis=-1), window))
        index = jnp.arange(count * each)[None]
        row, column = row * vision.merge + index % each // vision.merge, column * vision.merge + index % vision.merge
        pairs = jnp.repeat(jnp.stack([row, column], axis=-1), vision.tower.head_dim // 4, axis=-1)
        whole = View(Tokens(number, index, number), Rules(causal=False), rotation(vision.tower.rope, pairs))
        windowed = whole._replace(tokens=whole.tokens._replace(segments=window))

        kernel = self.embed[...].reshape(vision.tower.hidden, -1)
        x = project(patches.reshape(batch, count * each, -1).astype(self.dtype), kernel)
        x = run_stack(self.blocks, State(x), Context(whole, token_seeds(key, row, column), windowed)).x
        merged = self.down(ACTIVATIONS["gelu"](self.up(self.norm(x).reshape(batch, count, -1))))
        return take(merged, jnp.argsort(order, axis=1))
