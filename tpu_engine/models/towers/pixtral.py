"""Mistral 3's tower is Pixtral. In the prompt, a token ends each row of an image's tokens."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tpu_engine.data.images.patches import CHANNELS
from tpu_engine.data.images.processor import AS_BYTES, ImageLimit, ImageProcessor, token_text
from tpu_engine.errors import BadInput
from tpu_engine.models.spec.block import BlockSettings
from tpu_engine.models.spec.shapes import Spec
from tpu_engine.models.towers.kind import Patches, Tower, patch_kernel

if TYPE_CHECKING:
    from jax import Array

    from tpu_engine.models.modules import LayerModule

ROW_END = "[IMG_BREAK]"
IMAGE_END = "[IMG_END]"


@dataclass(frozen=True, kw_only=True)
class PixtralProcessor(ImageProcessor):
    class_name = "PixtralImageProcessorPil"

    def placeholder(self, tokenizer: Any) -> str:
        return token_text(tokenizer, self.image_id)

    def tokens_text(self, tokenizer: Any, height: int, width: int) -> str:
        if not tokenizer.added_tokens_encoder.keys() >= {ROW_END, IMAGE_END}:
            raise BadInput(f"model.source: an image needs the tokens {ROW_END} and {IMAGE_END} in the tokenizer")
        return ROW_END.join([token_text(tokenizer, self.image_id) * width] * height) + IMAGE_END

    def settings(self, loaded: Any, limit: ImageLimit) -> dict[str, Any]:
        """Limit the longer side to that of a square image of the limit's tokens."""
        side = math.isqrt(limit.tokens) * self.patch * self.merge
        return {"size": {edge: min(pixels, side) for edge, pixels in dict(loaded.size).items()}}

    def resized(self, loaded: Any, pixels: np.ndarray) -> np.ndarray:
        return loaded(pixels, patch_size=self.patch * self.merge, **AS_BYTES)["pixel_values"][0]


@dataclass(frozen=True, kw_only=True)
class PixtralTower(Tower):
    activation: str
    output_norm_eps: float

    def parameters(self, hidden: int) -> dict[str, Spec]:
        width = self.stack.hidden
        return {
            "embed.weight": patch_kernel(width, CHANNELS, self.processor.patch, self.processor.patch),
            "merger.weight": Spec((width, width * self.processor.merge**2), ("embed", None)),
        }

    def linears(self, hidden: int) -> dict[str, Spec]:
        return {
            "up": Spec((hidden, self.stack.hidden), ("mlp", "embed")),
            "down": Spec((hidden, hidden), ("embed", "mlp")),
        }

    def norms(self) -> dict[str, BlockSettings]:
        return {"input_norm": self.stack, "norm": replace(self.stack, norm_eps=self.output_norm_eps)}

    def embed(self, module: LayerModule, patches: Patches) -> Array:
        from tpu_engine.models.modules import project

        kernel = module.parameter("embed.weight").reshape(self.stack.hidden, -1)
        return module.norm["input_norm"](project(patches.values.astype(module.setup.dtype), kernel))

    def merge(self, module: LayerModule, outputs: list[Array]) -> list[Array]:
        from tpu_engine.models.modules import ACTIVATIONS, project

        by_channel = module.norm["norm"](outputs[-1]).swapaxes(2, 3)
        merged = project(by_channel.reshape(*by_channel.shape[:2], -1), module.parameter("merger.weight"))
        return [module.linear["down"](ACTIVATIONS[self.activation](module.linear["up"](merged)))]
