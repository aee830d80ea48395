"""Encode examples with images, for Qwen2.5-VL. Until the chat template has run, a mark stands for each image."""

import hashlib
import io
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from tpu_engine.data.chat.dialect import REMEDY
from tpu_engine.data.chat.renderer import Passage
from tpu_engine.data.encoding.example_types import ExampleType, single
from tpu_engine.data.encoding.text import Column, TextEncoder
from tpu_engine.data.layouts.attachments import TAG, image_bytes, with_listed, without_images
from tpu_engine.data.layouts.sample import Sample
from tpu_engine.data.layouts.to_sample import RowParser
from tpu_engine.data.model_facts import config_with_defaults
from tpu_engine.data.record import BadRow
from tpu_engine.data.rows import ArrayWriter, ManifestExtras, PixelSettings
from tpu_engine.errors import BadInput
from tpu_engine.recipe.data import Data

MARK = re.compile("\ufdd3(?P<image>\\w+)\ufdd4")


class _StoredImage(NamedTuple):
    """This says where an image's patches start in the scratch file, and how many tokens high and wide it is."""

    start: int
    height: int
    width: int

    @property
    def tokens(self) -> int:
        return self.height * self.width


class ImageTextEncoder(TextEncoder):
    def __init__(self, tokenizer: Any, data: Data, folder: Path, scratch: IO[bytes]) -> None:
        super().__init__(tokenizer, data)
        self.data = data
        self.folder = folder
        self.scratch = scratch
        self.config = config_with_defaults(folder)
        self._processor: Any = None
        self._stored: dict[str, _StoredImage] = {}  # The key is the hash of the image's file.
        self._images_of: dict[int, list[_StoredImage]] = {}  # The key is the sample's.

    def example_type(self, usual: ExampleType) -> ExampleType:
        return replace(usual, example=self._example) if usual.takes_text else usual

    def read(self, parser: RowParser, row: Any, file: str) -> tuple[str, Sample]:
        if not isinstance(row, dict):
            return parser.read(row)
        row, listed = without_images(row, lambda image: self._mark(image, file), parser.log)
        layout, sample = parser.read(row)
        if listed or TAG in repr(sample):
            sample = with_listed(sample, listed)
        return layout, sample

    def passages(self, sample: Sample, prompted: bool = True) -> list[Passage]:
        """Render the sample, and put each image's tokens in the place of its mark."""
        (passage,) = super().passages(sample, prompted)
        if passage.earlier and any(MARK.search(each.text) for each in (passage, *passage.earlier)):
            raise BadInput(f"the chat template rewrites earlier turns, which rows with images cannot have; {REMEDY}")
        ids = [self.config.vision_start_token_id, self.config.image_token_id, self.config.vision_end_token_id]
        opening, pad, closing = self.tokenizer.convert_ids_to_tokens(ids)
        text = passage.text
        spans = passage.spans
        marks = list(MARK.finditer(text))
        if (pad and pad in text) or any(mark["image"] not in self._stored for mark in marks):
            raise BadRow("special_token", "the text holds the token that stands for an image")
        for mark in reversed(marks):
            if any(start <= mark.start() < end for start, end in spans):
                raise BadRow("bad_image", "an image is in the text to train on")
            tokens = opening + pad * self._stored[mark["image"]].tokens + closing
            text = text[: mark.start()] + tokens + text[mark.end() :]
            grown = len(tokens) - len(mark[0])
            spans = [(start + grown, end + grown) if start > mark.start() else (start, end) for start, end in spans]
        if marks:
            self._images_of[sample.key()] = [self._stored[mark["image"]] for mark in marks]
        return [replace(passage, text=text, spans=spans)]

    def _example(self, sequences: list[np.ndarray], data: Data) -> tuple[np.ndarray, int]:
        tokens, cut = single(sequences, data)
        pad = self.config.image_token_id
        if np.count_nonzero(tokens["ids"] == pad) < np.count_nonzero(sequences[0]["ids"] == pad):
            raise BadRow("too_long", "data.max_length would cut an image; raise it, or lower data.max_image_tokens")
        return tokens, cut

    def _mark(self, image: Any, file: str) -> str:
        """Store the image's patches, and return the mark that stands for it."""
        content = image_bytes(image, file)
        name = hashlib.sha256(content).hexdigest()[:32]
        if name not in self._stored:
            patches, height, width = self._patches(content, image if isinstance(image, str) else "an image")
            self._stored[name] = _StoredImage(self.scratch.tell(), height, width)
            self.scratch.write(patches.tobytes())
        return f"\ufdd3{name}\ufdd4"

    def _patches(self, content: bytes, name: str) -> tuple[np.ndarray, int, int]:
        """Return an image's patches, and its height and width in tokens.

        The patches are bytes, with one frame. `Rows` normalises and repeats them, to eight times the size.
        """
        self._processor = self._processor or _load_processor(self.folder, self.config, self.data)
        processor = self._processor
        from PIL import Image, ImageOps

        try:
            image = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
            found = processor(image, do_rescale=False, do_normalize=False, return_tensors="np")
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise BadRow("bad_image", f"{name[:100]} cannot be read: {error}") from None
        frames = found["pixel_values"].reshape(-1, processor.temporal_patch_size, processor.patch_size**2)
        height, width = found["image_grid_thw"][0, 1:] // processor.merge_size
        return frames[:, 0].astype(np.uint8), int(height), int(width)

    def write_extras(self, column: Column, row_starts: np.ndarray, writer: ArrayWriter) -> ManifestExtras:
        images = []
        places = []
        image_rows = [0]
        for keys in np.split(column("key"), row_starts[1:-1]):
            in_row = [image for key in keys.tolist() for image in self._images_of.get(key, ())]
            for number, image in enumerate(in_row, 1):
                places += [(number, y, x) for y, x in np.ndindex(image.height, image.width)]
            images += in_row
            image_rows.append(len(places))
        if not images:
            return {}
        channels = self.config.vision_config.in_channels
        token_shape = (self._processor.merge_size**2, channels, 1, self._processor.patch_size**2)
        chunks = (self._read_patches(image, math.prod(token_shape)) for image in images)
        writer.write_chunks("patches", "|u1", (len(places), *token_shape), chunks)
        writer.write("places", np.array(places, "<i4"))
        writer.write("image_rows", np.array(image_rows, "<i8"))
        return {"pixels": _pixel_settings(self._processor)}

    def _read_patches(self, image: _StoredImage, token_bytes: int) -> bytes:
        self.scratch.seek(image.start)
        return self.scratch.read(image.tokens * token_bytes)


def _pixel_settings(processor: Any) -> PixelSettings:
    return {
        "scale": processor.rescale_factor if processor.do_rescale else 1,
        "mean": list(processor.image_mean) if processor.do_normalize else [0],
        "spread": list(processor.image_std) if processor.do_normalize else [1],
        "frames": processor.temporal_patch_size,
    }


def _load_processor(folder: Path, config: Any, data: Data) -> Any:
    try:
        import PIL  # noqa: F401
    except ImportError:
        raise BadInput("the data has images; to read them, install the extra podtune[vision]") from None
    from transformers import Qwen2VLImageProcessorPil

    try:
        processor: Any = Qwen2VLImageProcessorPil.from_pretrained(folder, local_files_only=True)
    except OSError:
        raise BadInput("model.source has no preprocessor_config.json, which says how to read images") from None
    for ours, key in {"patch_size": "patch_size", "merge_size": "spatial_merge_size"}.items():
        if getattr(processor, ours) != getattr(config.vision_config, key):
            raise BadInput(f"model.source: {ours} in preprocessor_config.json is not config.json's {key}")
    max_tokens = data.max_image_tokens or data.max_length // 2
    max_pixels = max_tokens * (processor.patch_size * processor.merge_size) ** 2
    limits = {edge: min(pixels, max_pixels) for edge, pixels in dict(processor.size).items()}
    processor.size = replace(processor.size, **limits)
    return processor
