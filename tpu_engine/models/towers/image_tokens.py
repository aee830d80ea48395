"""Encoded images enter the decoder here, with the positions and the mask that their tower asks for."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from tpu_engine.models.cache import IMAGES_ENTRY
from tpu_engine.models.inputs import Cache, Context, EncodedImages
from tpu_engine.models.positions import sum_before
from tpu_engine.models.towers.kind import Tower


class _Places(NamedTuple):
    """Each array is [batch, length], and is zero for text."""

    number: Array
    row: Array
    column: Array
    height: Array
    width: Array

    @classmethod
    def of(cls, images: EncodedImages) -> "_Places":
        return cls(*jnp.unstack(images.places, axis=-1))

    @property
    def tokens_before(self) -> Array:
        return self.row * self.width + self.column

    @property
    def tokens_after(self) -> Array:
        return jnp.maximum(self.height * self.width - 1 - self.tokens_before, 0)


def insert(tower: Tower, images: EncodedImages, x: Array, context: Context) -> tuple[Array, Array, Context]:
    """Return the embeddings `x` with the images in them, the ids for other tables to look up, and the new context."""
    places = _Places.of(images)
    is_image = places.number > 0
    embeddings = jnp.where(is_image[..., None, None], images.embeddings.astype(x.dtype), 0)
    if tower.levels > 1:
        context = context._replace(after_layers=embeddings[:, :, 1:])
    if tower.two_way_tokens:
        attention = context.attention._replace(ahead=places.tokens_after, most_ahead=tower.two_way_tokens)
        context = context._replace(attention=attention, ahead_needs_window=tower.two_way_needs_window)
    ids = context.tokens.ids
    if tower.stand_in_id is not None:
        ids = jnp.where(is_image, tower.stand_in_id, ids)
    return jnp.where(is_image[..., None], embeddings[:, :, 0], x), ids, context


def with_positions(
    tower: Tower, images: EncodedImages | None, context: Context, cache: Cache | None
) -> tuple[Context, Cache | None]:
    """Give each RoPE pair its position in time, height or width, if the tower has those axes.

    An image's tokens share one start, and the text goes on after the image's longer side. So it lags behind its tokens.
    """
    if not tower.rope_axes or (images is None and cache is None):
        return context, cache
    positions = context.tokens.positions
    if cache is not None:
        positions -= cache[IMAGES_ENTRY]["lag"][0, :, None]
    if images is None:
        return context._replace(rope_positions=positions[..., None]), cache

    places = _Places.of(images)
    saved = places.height * places.width - jnp.maximum(places.height, places.width)
    lags = jnp.where(places.tokens_after == 0, saved, 0)
    start = positions - sum_before(lags, context.tokens) - places.tokens_before
    by_axis = jnp.stack([start, start + places.row, start + places.column], axis=-1)
    if cache is not None:
        cache = cache | {IMAGES_ENTRY: {"lag": cache[IMAGES_ENTRY]["lag"] + lags.sum(1)}}
    return context._replace(rope_positions=by_axis[..., np.array(tower.rope_axes)]), cache
