"""A batch's images lie in four columns. A row's images lie end to end, so images of any sizes give the same shapes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tpu_engine.data.images.patches import CHANNELS, PlacedImage

NO_IMAGE = -1
IMAGE_TILE = 32  # The patches of so many tokens fill whole tiles of an attention kernel.


class ImageShape(NamedTuple):
    tokens: int  # A row has room for so many image tokens.
    patches: int  # Each token has so many patches.
    values: int  # Each patch has so many bytes.


def image_columns(rows: Sequence[Sequence[PlacedImage]], width: int, shape: ImageShape) -> dict[str, np.ndarray]:
    """Return the fields of `Images` for rows with these images. One that a row has twice is there once."""
    image_at = np.full((len(rows), width), NO_IMAGE, np.int32)
    places = np.zeros((len(rows), shape.tokens, 5), np.int32)
    patches = np.zeros((len(rows), *shape), np.uint8)
    normalization = np.zeros((len(rows), 1, 2, CHANNELS), np.float32)
    for row, images in enumerate(rows):
        starts: dict[str, int] = {}
        end = 0
        for image, indices in images:
            if image.name not in starts:
                starts[image.name] = end
                places[row, end : end + image.tokens] = image.places(len(starts))
                patches[row, end : end + image.tokens] = image.pixels.reshape(-1, shape.patches, shape.values)
                normalization[row] = image.normalization
                end += image.tokens
            image_at[row, indices] = starts[image.name] + np.arange(image.tokens)
    return {"image_at": image_at, "places": places, "patches": patches, "normalization": normalization}
