"""A family's processor says how an image is resized, and which tokens stand for it. Each tower brings its own."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tpu_engine.data.images.decode import MOST_PIXELS, ImageFile, Picture, decode
from tpu_engine.data.images.patches import CHANNELS, ImagePatches
from tpu_engine.data.record import BadRow
from tpu_engine.errors import BadInput
from tpu_engine.recipe.data import Data

AS_BYTES = {"do_rescale": False, "do_normalize": False, "input_data_format": "channels_first", "return_tensors": "np"}


class ImageLimit(NamedTuple):
    """An image is scaled down to so many tokens. A limit that no user asked for gives way to the model's needs."""

    tokens: int
    is_asked: bool = False

    @classmethod
    def of(cls, data: Data) -> "ImageLimit":
        return cls(data.max_image_tokens or data.max_length // 2, data.max_image_tokens is not None)

    @classmethod
    def for_context(cls, context: int) -> "ImageLimit":
        """Return the limit of a finished model. Its own files have the one that it was trained with."""
        return cls(context // 2)


@dataclass(frozen=True, kw_only=True)
class ImageProcessor(ABC):
    """Two models with equal processors can read the same prepared rows. `loaded` is transformers' own processor."""

    class_name: ClassVar[str]
    """transformers has a processor of this name, which needs no PyTorch."""

    image_id: int  # Each of these tokens stands for `merge` x `merge` patches.
    patch: int  # A patch's side has so many pixels.
    merge: int

    @abstractmethod
    def placeholder(self, tokenizer: Any) -> str:
        """Return what the family's chat template writes for an image."""

    @abstractmethod
    def tokens_text(self, tokenizer: Any, height: int, width: int) -> str:
        """Return what takes the placeholder's place, for an image that is so many tokens high and wide."""

    @abstractmethod
    def settings(self, loaded: Any, limit: ImageLimit) -> dict[str, Any]:
        """Return the settings of preprocessor_config.json that keep images within a limit. Refuse one that is unfit."""

    @abstractmethod
    def resized(self, loaded: Any, pixels: np.ndarray) -> np.ndarray:
        """Resize pixels, [channels, height, width], to whole tokens."""


def token_text(tokenizer: Any, token_id: int) -> str:
    token = tokenizer.added_tokens_decoder.get(token_id)
    if token is None:
        raise BadInput(f"model.source: config.json marks images with the token {token_id}, which the tokenizer lacks")
    return token.content


def require_equal(**pairs: tuple[Any, Any]) -> None:
    """Refuse a setting of the processor's that is not what the model needs. Each pair has the two in that order."""
    for key, (found, needed) in pairs.items():
        if found != needed:
            raise BadInput(f"model.source: {key} is {found} in preprocessor_config.json, and the model needs {needed}")


@dataclass(frozen=True)
class ImageReader:
    """A reader turns image files into patches for the model whose side files are in `folder`."""

    processor: ImageProcessor
    folder: str | os.PathLike[str]
    limit: ImageLimit

    @cached_property
    def settings(self) -> dict[str, Any]:
        loaded = self._load()
        require_equal(do_resize=(loaded.do_resize, True))
        return self.processor.settings(loaded, self.limit)

    @cached_property
    def normalization(self) -> np.ndarray:
        loaded = self._loaded
        mean = np.broadcast_to(loaded.image_mean if loaded.do_normalize else 0, CHANNELS)
        spread = np.broadcast_to(loaded.image_std if loaded.do_normalize else 1, CHANNELS)
        scale = loaded.rescale_factor if loaded.do_rescale else 1
        return np.array([scale / spread, -mean / spread], np.float32)

    def read(self, file: ImageFile, most_pixels: int = MOST_PIXELS) -> ImagePatches:
        resized = self._resized(decode(file, most_pixels), file.label)
        return ImagePatches.of(file.name, resized, self.processor.patch, self.processor.merge, self.normalization)

    def _resized(self, picture: Picture, label: str) -> np.ndarray:
        try:
            return self.processor.resized(self._loaded, np.asarray(picture).transpose(2, 0, 1))
        except ValueError as error:
            raise BadRow("bad_image", f"{label} cannot be resized from {picture.size}: {error}") from None

    @cached_property
    def _loaded(self) -> Any:
        return self._load(**self.settings)

    def _load(self, **changes: Any) -> Any:
        import transformers

        processor_class = getattr(transformers, self.processor.class_name)
        try:
            written, _ = processor_class.get_image_processor_dict(self.folder, local_files_only=True)
            return processor_class.from_dict(written | changes)
        except OSError:
            raise BadInput("model.source has no preprocessor_config.json, which says how to read images") from None
        except (ValueError, TypeError) as error:
            raise BadInput(f"model.source: preprocessor_config.json: {error}") from None
