"""Encode rows that may have images. The patches wait in a scratch file until the rows are written.

While a row is cut and split into examples, an image's tokens have negative ids, which say whose they are.
"""

import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np

from tpu_engine.data.audit.records import ImageFigures, Thumbnail
from tpu_engine.data.chat.renderer import Passage
from tpu_engine.data.encoding.example_types import ExampleType
from tpu_engine.data.encoding.image_tokens import check_image_tokens, with_image_tokens
from tpu_engine.data.encoding.text import Column, TextEncoder
from tpu_engine.data.images.columns import IMAGE_TILE
from tpu_engine.data.images.decode import jpeg_url
from tpu_engine.data.images.patches import CHANNELS, ImagePatches
from tpu_engine.data.images.processor import ImageReader
from tpu_engine.data.images.stored import IMAGE, ImageFacts
from tpu_engine.data.layouts.sample import Sample
from tpu_engine.data.layouts.to_sample import RowParser
from tpu_engine.data.layouts.with_images import read_with_images
from tpu_engine.data.packed.holdout import spread_evenly
from tpu_engine.data.record import BadRow
from tpu_engine.data.rows import ArrayWriter, ManifestExtras
from tpu_engine.recipe.data import Data

THUMBNAILS = 4
THUMBNAIL_SIDE = 128


class _KeptImage(NamedTuple):
    name: str
    number: int
    start: int  # Its patches begin at this byte of the scratch file.
    height: int
    width: int

    @property
    def tokens(self) -> int:
        return self.height * self.width


class ImageTextEncoder(TextEncoder):
    def __init__(self, tokenizer: Any, data: Data, reader: ImageReader, scratch: IO[bytes]) -> None:
        super().__init__(tokenizer, data, reader.processor)
        self.reader = reader
        self.image_id = reader.processor.image_id
        self.token_shape = (reader.processor.merge**2, CHANNELS * reader.processor.patch**2)
        self._scratch = scratch
        self._by_name: dict[str, _KeptImage] = {}
        self._by_number: list[_KeptImage] = []
        self._of_example: dict[int, list[_KeptImage]] = {}  # The key is where the example starts in the pool.

    def example_type(self, usual: ExampleType) -> ExampleType:
        return replace(usual, example=partial(_with_whole_images, usual))

    def read(self, parser: RowParser, row: Any, file: str) -> tuple[str, Sample]:
        layout, sample, files = read_with_images(parser, row, file)
        for name in [name for name in files if name not in self._by_name]:
            image = self.reader.read(files[name])
            kept = _KeptImage(name, len(self._by_number), self._scratch.tell(), image.height, image.width)
            self._scratch.write(image.pixels.data)
            self._by_name[name] = kept
            self._by_number.append(kept)
        return layout, sample

    def passages(self, sample: Sample, prompted: bool = True) -> list[Passage]:
        passages = super().passages(sample, prompted)
        return [with_image_tokens(each, self.reader.processor, self.tokenizer, self._by_name) for each in passages]

    def tokens(self, passage: Passage, encoding: Any) -> np.ndarray:
        tokens = super().tokens(passage, encoding)
        if images := [self._by_name[name] for name in passage.images]:
            own_ids = np.repeat([-1 - image.number for image in images], [image.tokens for image in images])
            check_image_tokens(tokens["ids"], self.image_id, len(own_ids))
            tokens["ids"][tokens["ids"] == self.image_id] = own_ids
        return tokens

    def finish(self, example: np.ndarray, start: int) -> None:
        is_image = example["ids"] < 0
        numbers = -1 - example["ids"][is_image]
        while len(numbers):
            image = self._by_number[numbers[0]]
            self._of_example.setdefault(start, []).append(image)
            numbers = numbers[image.tokens :]
        example["ids"][is_image] = self.image_id

    def write_extras(self, column: Column, row_starts: np.ndarray, writer: ArrayWriter) -> ManifestExtras:
        if not self._of_example:
            return {}
        by_example = [self._of_example.get(start, []) for start in column("start").tolist()]
        by_row = [list(itertools.chain(*by_example[first:end])) for first, end in itertools.pairwise(row_starts)]
        distinct = list(dict.fromkeys(image for images in by_row for image in images))
        if not distinct:
            return {}
        self._scratch.flush()
        self._add_to_digest(by_row, writer)
        self._write_arrays(distinct, by_example, ArrayWriter(writer.folder))
        most = max(sum(image.tokens for image in set(images)) for images in by_row)
        facts = ImageFacts(
            image_id=self.image_id,
            normalization=self.reader.normalization.tolist(),
            row_tokens=math.ceil(most / IMAGE_TILE) * IMAGE_TILE,
        )
        return {"image_facts": facts, "images": self._figures(distinct, by_example)}

    def _add_to_digest(self, by_row: list[list[_KeptImage]], writer: ArrayWriter) -> None:
        """Add each row's pixels and their places to the digest, which names runs however the images are stored."""
        for image in itertools.chain.from_iterable(by_row):
            writer.add_to_digest(self._patches(image).pixels)
        for images in by_row:
            for number, image in enumerate(images, 1):
                writer.add_to_digest(np.array([(number, *at) for at in np.ndindex(image.height, image.width)], "<i4"))
        writer.add_to_digest(np.cumsum([0, *(sum(image.tokens for image in row) for row in by_row)], dtype="<i8"))

    def _write_arrays(
        self, distinct: list[_KeptImage], by_example: list[list[_KeptImage]], writer: ArrayWriter
    ) -> None:
        starts = np.cumsum([0, *(image.tokens for image in distinct)]).tolist()
        chunks: Iterator[bytes] = (self._patches(image).pixels.tobytes() for image in distinct)
        writer.write_chunks("patches", "|u1", (starts[-1], *self.token_shape), chunks)
        table = [(each.name, start, each.height, each.width) for each, start in zip(distinct, starts, strict=False)]
        writer.write("images", np.array(table, IMAGE))
        numbers = {image: number for number, image in enumerate(distinct)}
        writer.write("example_images", np.array([numbers[image] for images in by_example for image in images], "<i4"))
        writer.write("image_starts", np.cumsum([0, *map(len, by_example)], dtype="<i8"))

    def _figures(self, distinct: list[_KeptImage], by_example: list[list[_KeptImage]]) -> ImageFigures:
        thumbnails = []
        for image in spread_evenly(distinct, THUMBNAILS):
            picture = self._patches(image).picture
            url = jpeg_url(picture, THUMBNAIL_SIDE)
            thumbnails.append(Thumbnail(url=url, width=picture.width, height=picture.height, tokens=image.tokens))
        return ImageFigures(
            count=len(distinct),
            tokens=sum(image.tokens for images in by_example for image in images),
            largest=max(image.tokens for image in distinct),
            bytes=sum(image.tokens for image in distinct) * math.prod(self.token_shape),
            thumbnails=thumbnails,
        )

    def _patches(self, image: _KeptImage) -> ImagePatches:
        shape = (image.height, image.width, *self.token_shape)
        content = os.pread(self._scratch.fileno(), math.prod(shape), image.start)
        return ImagePatches(image.name, np.frombuffer(content, np.uint8).reshape(shape), self.reader.normalization)


def _with_whole_images(usual: ExampleType, sequences: list[np.ndarray], data: Data) -> tuple[np.ndarray, int]:
    """Make the usual example, and refuse it if it has lost any part of an image."""
    tokens, cut = usual.example(sequences, data)
    is_image = tokens["ids"] < 0
    kept = np.count_nonzero(is_image)
    if tokens["branches"].any():  # A shared prompt's images serve every answer.
        kept += (len(sequences) - 1) * np.count_nonzero(is_image & (tokens["branches"] == 0))
    if kept < sum(np.count_nonzero(each["ids"] < 0) for each in sequences):
        raise BadRow("too_long", "data.max_length would cut an image; raise it, or lower data.max_image_tokens")
    return tokens, cut
