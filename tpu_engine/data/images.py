"""Examples with images, for Qwen2.5-VL. Until the chat template has run, a mark stands in the text for each."""

import hashlib
import io
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from tpu_engine import store
from tpu_engine.data.attachments import TAG, image_bytes, with_listed, without_images
from tpu_engine.data.chat import Passage
from tpu_engine.data.forms import Form, single
from tpu_engine.data.layouts import Layouts
from tpu_engine.data.record import BadRow
from tpu_engine.data.samples import Sample
from tpu_engine.data.tokenizer import Encoder, model_config
from tpu_engine.errors import BadInput
from tpu_engine.models.config import read_config
from tpu_engine.recipe.data import Data

MARK = re.compile("\ufdd3(\\w+)\ufdd4")


def takes_images(folder: Path) -> bool:
    return model_config(folder).get("model_type") == "qwen2_5_vl"


class WithImages(Encoder):
    def __init__(self, tokenizer: Any, data: Data, folder: Path, scratch: IO[bytes]) -> None:
        super().__init__(tokenizer, data)
        self.data, self.folder, self.scratch = data, folder, scratch
        self.config = read_config(str(folder / "config.json"))
        self._ids = [self.config[f"{name}_token_id"] for name in ("vision_start", "image", "vision_end")]
        self._processor: Any = None
        self._stored: dict[str, tuple[int, int, int]] = {}  # Where each image starts, and its size in tokens.
        self._by_row: dict[int, list[str]] = {}

    def form(self, usual: Form) -> Form:
        return replace(usual, example=self._example) if usual.name == "single" else usual

    def read(self, layouts: Layouts, row: Any, file: str) -> tuple[str, Sample]:
        if not isinstance(row, dict):
            return layouts.read(row)
        row, listed = without_images(row, lambda image: self._mark(image, file))
        layout, sample = layouts.read(row)
        return layout, with_listed(sample, listed) if listed or TAG in repr(sample) else sample

    def passages(self, sample: Sample) -> list[Passage]:
        (passage,), (start, pad, end) = super().passages(sample), self.tokenizer.convert_ids_to_tokens(self._ids)
        text, spans, marks = passage.text, passage.spans, list(MARK.finditer(passage.text))
        if (pad and pad in text) or any(mark[1] not in self._stored for mark in marks):
            raise BadRow("special_token", "the text holds the token that stands for an image")
        for mark in reversed(marks):
            if any(first <= mark.start() < last for first, last in spans):
                raise BadRow("bad_image", "an image is in the text to train on")
            tokens = start + pad * self._stored[mark[1]][1] * self._stored[mark[1]][2] + end
            text, grown = text[: mark.start()] + tokens + text[mark.end() :], len(tokens) - len(mark[0])
            spans = [(a + grown, b + grown) if a > mark.start() else (a, b) for a, b in spans]
        if marks:
            self._by_row[sample.key()] = [mark[1] for mark in marks]
        return [replace(passage, text=text, spans=spans)]

    def _example(self, sequences: list[np.ndarray], data: Data) -> tuple[np.ndarray, bool]:
        tokens, is_cut = single(sequences, data)
        if (tokens["ids"] == self._ids[1]).sum() < (sequences[0]["ids"] == self._ids[1]).sum():
            raise BadRow("too_long", "data.max_length would cut an image; raise it, or lower data.max_image_tokens")
        return tokens, is_cut

    def _mark(self, image: Any, file: str) -> str:
        content = image_bytes(image, file)
        if (name := hashlib.sha256(content).hexdigest()[:32]) not in self._stored:
            patches, rows, columns = self._patches(content, image if isinstance(image, str) else "an image")
            self._stored[name] = self.scratch.tell(), rows, columns
            self.scratch.write(patches.tobytes())
        return f"\ufdd3{name}\ufdd4"

    def _patches(self, content: bytes, name: str) -> tuple[np.ndarray, int, int]:
        """Bytes, with one frame: `Rows` normalises and repeats them, which makes them eight times as large."""
        processor = self._processor = self._processor or _processor(self.folder, self.config, self.data)
        from PIL import Image, ImageOps

        try:
            image = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
            found = processor(image, do_rescale=False, do_normalize=False, return_tensors="np")
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise BadRow("bad_image", f"{name[:100]} cannot be read: {error}") from None
        frames = found["pixel_values"].reshape(-1, processor.temporal_patch_size, processor.patch_size**2)
        rows, columns = found["image_grid_thw"][0, 1:] // processor.merge_size
        return frames[:, 0].astype(np.uint8), int(rows), int(columns)

    def write_extras(
        self, column: Callable[[str], np.ndarray], bounds: np.ndarray, folder: str, digest: Any
    ) -> dict[str, Any]:
        keys = column("key")
        rows = [
            [name for key in row.tolist() for name in self._by_row.get(key, ())] for row in np.split(keys, bounds[1:-1])
        ]
        if not any(rows):
            return {}
        grids = [
            [(i + 1, *at) for i, name in enumerate(row) for at in np.ndindex(self._stored[name][1:])] for row in rows
        ]
        places, p = np.array([place for grid in grids for place in grid], "<i4"), self._processor
        shape = (len(places), p.merge_size**2, self.config["vision_config"]["in_channels"], 1, p.patch_size**2)
        with store.writing(store.join(folder, "patches.npy")) as path, open(path, "wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
            for start, height, width in (self._stored[name] for row in rows for name in row):
                self.scratch.seek(start)
                file.write(chunk := self.scratch.read(height * width * int(np.prod(shape[1:]))))
                digest.update(chunk)
        for name, values in {"places": places, "image_rows": np.cumsum([0, *map(len, grids)], dtype="<i8")}.items():
            digest.update(values.tobytes())
            with store.writing(store.join(folder, f"{name}.npy")) as path, open(path, "wb") as file:
                np.save(file, values)
        mean, spread = (list(p.image_mean), list(p.image_std)) if p.do_normalize else ([0], [1])
        scale = p.rescale_factor if p.do_rescale else 1
        return {"pixels": {"scale": scale, "mean": mean, "spread": spread, "frames": p.temporal_patch_size}}


def _processor(folder: Path, config: dict[str, Any], data: Data) -> Any:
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
        if getattr(processor, ours) != config["vision_config"][key]:
            raise BadInput(f"model.source: {ours} in preprocessor_config.json is not config.json's {key}")
    most = (data.max_image_tokens or data.max_length // 2) * (processor.patch_size * processor.merge_size) ** 2
    processor.size = replace(
        processor.size, **{edge: min(pixels, most) for edge, pixels in dict(processor.size).items()}
    )
    return processor
