"""Gemma 4's tower scales an image of any shape to a budget of tokens, and pools 3 x 3 patches into each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tpu_engine.data.images.patches import CHANNELS
from tpu_engine.data.images.processor import ImageLimit, ImageProcessor, require_equal, token_text
from tpu_engine.errors import BadInput
from tpu_engine.models.spec.shapes import Spec
from tpu_engine.models.towers.kind import Patches, Tower, vector

if TYPE_CHECKING:
    from jax import Array

    from tpu_engine.models.modules import LayerModule

BUDGETS = (70, 140, 280, 560, 1120)
TABLES = "patches.position_embedding_table"


@dataclass(frozen=True, kw_only=True)
class Gemma4Processor(ImageProcessor):
    class_name = "Gemma4ImageProcessorPil"

    start_id: int
    end_id: int

    def placeholder(self, tokenizer: Any) -> str:
        return token_text(tokenizer, self.image_id)

    def tokens_text(self, tokenizer: Any, height: int, width: int) -> str:
        start, token, end = (token_text(tokenizer, each) for each in (self.start_id, self.image_id, self.end_id))
        return start + token * height * width + end

    def settings(self, loaded: Any, limit: ImageLimit) -> dict[str, Any]:
        """Choose the largest budget within the limit. Only one that was asked for can pass the checkpoint's own."""
        require_equal(
            patch_size=(loaded.patch_size, self.patch), pooling_kernel_size=(loaded.pooling_kernel_size, self.merge)
        )
        if limit.is_asked and limit.tokens < BUDGETS[0]:
            raise BadInput(f"data.max_image_tokens: this model's least budget for an image is {BUDGETS[0]} tokens")
        most = limit.tokens if limit.is_asked else min(limit.tokens, loaded.max_soft_tokens)
        return {"max_soft_tokens": max((budget for budget in BUDGETS if budget <= most), default=BUDGETS[0])}

    def resized(self, loaded: Any, pixels: np.ndarray) -> np.ndarray:
        most_patches = loaded.max_soft_tokens * self.merge**2
        return loaded.aspect_ratio_preserving_resize(pixels, self.patch, most_patches, self.merge, loaded.resample)


@dataclass(frozen=True, kw_only=True)
class Gemma4Tower(Tower):
    turns_columns_first = True

    positions: int  # Each of the two tables, for columns and for rows, has so many.
    standardizes: bool

    def parameters(self, hidden: int) -> dict[str, Spec]:
        width = self.stack.hidden
        return {
            "embed.weight": Spec((width, CHANNELS * self.processor.patch**2), ("embed", None)),
            TABLES: Spec((2, self.positions, width), (None, None, "embed")),
            **dict.fromkeys(self.constants(), vector(width)),
        }

    def linears(self, hidden: int) -> dict[str, Spec]:
        return {"project": Spec((hidden, self.stack.hidden), ("embed", None))}

    def initial_values(self) -> dict[str, float]:
        return {"pooled.std_bias": 0.0, "pooled.std_scale": 1.0} if self.standardizes else {}

    def constants(self) -> tuple[str, ...]:
        return tuple(self.initial_values())

    def embed(self, module: LayerModule, patches: Patches) -> Array:
        from tpu_engine.models.modules import project

        width = self.stack.hidden
        kernel = module.parameter("embed.weight").reshape(width, -1, CHANNELS).swapaxes(1, 2).reshape(width, -1)
        x = project((2 * patches.values - 1).astype(module.setup.dtype), kernel)
        by_column, by_row = module.constrain(module.parameter(TABLES))
        return (x + by_column[patches.column] + by_row[patches.row]).astype(x.dtype)

    def merge(self, module: LayerModule, outputs: list[Array]) -> list[Array]:
        from tpu_engine.models.modules import unit_rms

        pooled = outputs[-1].astype("float32").mean(2) * self.stack.hidden**0.5
        if self.standardizes:
            pooled = (pooled - module.parameter("pooled.std_bias")) * module.parameter("pooled.std_scale")
        return [module.linear["project"](unit_rms(pooled, self.stack.norm_eps).astype(module.setup.dtype))]
