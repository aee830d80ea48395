"""Prepared data holds each image once, as the bytes of its patches. docs/data.md describes the arrays."""

from collections.abc import Mapping
from functools import cached_property
from typing import TypedDict

import numpy as np

from tpu_engine.data.images.columns import ImageShape
from tpu_engine.data.images.patches import ImagePatches

IMAGE = np.dtype([("name", "S32"), ("start", "<i8"), ("height", "<i4"), ("width", "<i4")])


class ImageFacts(TypedDict):
    """A manifest holds these facts of its side's images."""

    image_id: int
    normalization: list[list[float]]
    row_tokens: int  # A batch has room for so many image tokens in a row.


class StoredImages:
    def __init__(self, facts: ImageFacts, arrays: Mapping[str, np.ndarray]) -> None:
        self.image_id = facts["image_id"]
        self.shape = ImageShape(facts["row_tokens"], *arrays["patches"].shape[1:])
        self._normalization = np.array(facts["normalization"], np.float32)
        self._arrays = arrays

    def of_example(self, example: int) -> list[ImagePatches]:
        start, end = self._arrays["image_starts"][example : example + 2]
        return [self._image(number) for number in self._arrays["example_images"][start:end]]

    def named(self, name: str) -> ImagePatches:
        return self._image(self._numbers[name])

    @property
    def largest(self) -> int:
        """Count the tokens of the largest image."""
        return int((self._arrays["images"]["height"] * self._arrays["images"]["width"]).max())

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name.decode(): number for number, name in enumerate(self._arrays["images"]["name"])}

    def _image(self, number: int) -> ImagePatches:
        name, start, height, width = self._arrays["images"][number].tolist()
        pixels = self._arrays["patches"][start : start + height * width]
        return ImagePatches(name.decode(), pixels.reshape(height, width, *pixels.shape[1:]), self._normalization)
