"""Gemma 3's tower is SigLIP at one size, whose patches are pooled to a fixed square of tokens."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tpu_engine.data.images.patches import CHANNELS
from tpu_engine.data.images.processor import AS_BYTES, ImageLimit, ImageProcessor, require_equal, token_text
from tpu_engine.errors import BadInput
from tpu_engine.models.spec.block import BlockSettings
from tpu_engine.models.spec.shapes import Spec
from tpu_engine.models.towers.kind import Patches, Tower, patch_kernel, vector

if TYPE_CHECKING:
    from jax import Array

    from tpu_engine.models.modules import LayerModule

PROJECTION = "projector.mm_input_projection_weight"


@dataclass(frozen=True, kw_only=True)
class Gemma3Processor(ImageProcessor):
    class_name = "Gemma3ImageProcessorPil"

    start_id: int
    end_id: int
    side: int  # Every image is so many tokens high and wide.

    def placeholder(self, tokenizer: Any) -> str:
        return token_text(tokenizer, self.start_id)

    def tokens_text(self, tokenizer: Any, height: int, width: int) -> str:
        start, token, end = (token_text(tokenizer, each) for each in (self.start_id, self.image_id, self.end_id))
        return f"\n\n{start}{token * height * width}{end}\n\n"

    def settings(self, loaded: Any, limit: ImageLimit) -> dict[str, Any]:
        pixels = self.side * self.merge * self.patch
        require_equal(
            size=((loaded.size["height"], loaded.size["width"]), (pixels, pixels)),
            do_pan_and_scan=(bool(loaded.do_pan_and_scan), False),
        )
        if limit.is_asked and limit.tokens < self.side**2:
            raise BadInput(f"data.max_image_tokens: this model gives every image {self.side**2} tokens")
        return {}

    def resized(self, loaded: Any, pixels: np.ndarray) -> np.ndarray:
        return loaded(pixels, **AS_BYTES)["pixel_values"][0]


@dataclass(frozen=True, kw_only=True)
class Gemma3Tower(Tower):
    side: int  # Every image is so many patches high and wide.

    def parameters(self, hidden: int) -> dict[str, Spec]:
        width = self.stack.hidden
        return {
            "embed.weight": patch_kernel(width, CHANNELS, self.processor.patch, self.processor.patch),
            "embed.bias": vector(width),
            "positions.weight": Spec((self.side**2, width), (None, "embed")),
            PROJECTION: Spec((width, hidden), (None, "embed")),
        }

    def norms(self) -> dict[str, BlockSettings]:
        return {"norm": self.stack, "pooled_norm": replace(self.stack, norm="rms_plus_one")}

    def initial_values(self) -> dict[str, float]:
        return {"pooled_norm.weight": 0.0}

    def embed(self, module: LayerModule, patches: Patches) -> Array:
        from tpu_engine.models.modules import project

        kernel = module.parameter("embed.weight").reshape(self.stack.hidden, -1)
        x = project(patches.values.astype(module.setup.dtype), kernel)
        table = module.constrain(module.parameter("positions.weight"))
        return (x + module.parameter("embed.bias") + table[patches.row * self.side + patches.column]).astype(x.dtype)

    def merge(self, module: LayerModule, outputs: list[Array]) -> list[Array]:
        from tpu_engine.models.modules import project

        pooled = module.norm["norm"](outputs[-1]).mean(2)
        return [project(module.norm["pooled_norm"](pooled), module.parameter(PROJECTION).T)]
