"""These records hold an image as a model reads it, and say where its tokens are in a prompt."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from PIL import Image

from tpu_engine.data.images.decode import Picture

CHANNELS = 3


@dataclass(frozen=True, eq=False)
class ImagePatches:
    """This is a resized image. Each of its tokens stands for a square of patches, and each patch for one of pixels."""

    name: str  # This is a hash of the image's file.
    pixels: (
        np.ndarray
    )  # These bytes are [height in tokens, width in tokens, patches a token, channels x patch x patch].
    normalization: np.ndarray  # [2, channels]. The tower multiplies a byte by the first row, and adds the second.

    @classmethod
    def of(cls, name: str, resized: np.ndarray, patch: int, merge: int, normalization: np.ndarray) -> "ImagePatches":
        """Cut up pixels, [channels, height, width], whose sides are whole numbers of tokens."""
        height, width = (side // (merge * patch) for side in resized.shape[1:])
        grid = resized.reshape(CHANNELS, height, merge, patch, width, merge, patch).transpose(1, 4, 2, 5, 0, 3, 6)
        return cls(name, grid.reshape(height, width, merge**2, -1).astype(np.uint8), normalization)

    @property
    def height(self) -> int:
        return self.pixels.shape[0]

    @property
    def width(self) -> int:
        return self.pixels.shape[1]

    @property
    def tokens(self) -> int:
        return self.height * self.width

    @cached_property
    def picture(self) -> Picture:
        """Put the patches together again, as the picture that the model sees."""
        merge = math.isqrt(self.pixels.shape[2])
        patch = math.isqrt(self.pixels.shape[3] // CHANNELS)
        grid = self.pixels.reshape(self.height, self.width, merge, merge, CHANNELS, patch, patch)
        return Image.fromarray(grid.transpose(0, 2, 5, 1, 3, 6, 4).reshape(self.height * merge * patch, -1, CHANNELS))

    def places(self, number: int) -> np.ndarray:
        """Describe each token as `Images.places` does, for an image that has this number in its row."""
        rows, columns = np.divmod(np.arange(self.tokens), self.width)
        return np.stack(np.broadcast_arrays(number, rows, columns, self.height, self.width), axis=1).astype(np.int32)


class PlacedImage(NamedTuple):
    image: ImagePatches
    indices: np.ndarray  # Its tokens are at these indices of a prompt or a row.

    @property
    def span(self) -> range:
        return range(int(self.indices[0]), int(self.indices[-1]) + 1)


class ImagePrompt(list[int]):
    """These are the ids of a prompt that has images. A copy or a slice of it is a plain list, without them."""

    def __init__(self, ids: Iterable[int], images: Iterable[PlacedImage]) -> None:
        super().__init__(ids)
        self.images = tuple(images)


def place(ids: Sequence[int] | np.ndarray, image_id: int, images: Iterable[ImagePatches]) -> list[PlacedImage]:
    """Give the image tokens among `ids` to the images in turn. Images that get none are left out."""
    indices = np.flatnonzero(np.asarray(ids) == image_id)
    placed = []
    for image in images:
        own, indices = np.split(indices, [image.tokens])
        if len(own):
            placed.append(PlacedImage(image, own))
    return placed


def as_prompt(ids: list[int], images: Sequence[PlacedImage]) -> list[int]:
    return ImagePrompt(ids, images) if images else ids


def images_of(prompt: Sequence[int]) -> tuple[PlacedImage, ...]:
    return prompt.images if isinstance(prompt, ImagePrompt) else ()


def patches_of(prompt: Sequence[int]) -> list[ImagePatches]:
    return [placed.image for placed in images_of(prompt)]
