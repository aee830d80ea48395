"""Qwen's towers take images of any shape, and merge 2 x 2 patches with an MLP."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tpu_engine.data.images.patches import CHANNELS
from tpu_engine.data.images.processor import ImageLimit, ImageProcessor, require_equal, token_text
from tpu_engine.models.spec.block import BlockSettings
from tpu_engine.models.spec.shapes import Spec
from tpu_engine.models.towers.kind import Patches, Tower, patch_kernel, vector

if TYPE_CHECKING:
    from jax import Array

    from tpu_engine.models.modules import LayerModule


@dataclass(frozen=True, kw_only=True)
class QwenProcessor(ImageProcessor):
    class_name = "Qwen2VLImageProcessorPil"

    start_id: int
    end_id: int

    def placeholder(self, tokenizer: Any) -> str:
        return self.tokens_text(tokenizer, 1, 1)

    def tokens_text(self, tokenizer: Any, height: int, width: int) -> str:
        start, token, end = (token_text(tokenizer, each) for each in (self.start_id, self.image_id, self.end_id))
        return start + token * height * width + end

    def settings(self, loaded: Any, limit: ImageLimit) -> dict[str, Any]:
        require_equal(patch_size=(loaded.patch_size, self.patch), merge_size=(loaded.merge_size, self.merge))
        most_pixels = limit.tokens * (self.patch * self.merge) ** 2
        least, most = (min(loaded.size[edge], most_pixels) for edge in ("shortest_edge", "longest_edge"))
        return {"size": {"shortest_edge": least, "longest_edge": most}, "min_pixels": least, "max_pixels": most}

    def resized(self, loaded: Any, pixels: np.ndarray) -> np.ndarray:
        return loaded.resize(pixels, size=loaded.size, resample=loaded.resample, factor=self.patch * self.merge)


@dataclass(frozen=True, kw_only=True)
class QwenTower(Tower):
    """This is Qwen2.5-VL's tower."""

    frames: int  # The kernel is made for so many frames of a video, and an image stands in each.

    def parameters(self, hidden: int) -> dict[str, Spec]:
        side = self.processor.patch
        return {"embed.weight": patch_kernel(self.stack.hidden, CHANNELS, self.frames, side, side)}

    def linears(self, hidden: int) -> dict[str, Spec]:
        return self._merger_linears("", hidden)

    def norms(self) -> dict[str, BlockSettings]:
        return {"norm": self.stack}

    def embed(self, module: LayerModule, patches: Patches) -> Array:
        from tpu_engine.models.modules import project

        kernel = module.parameter("embed.weight").astype("float32").sum(2)
        return project(patches.values.astype(module.setup.dtype), kernel.reshape(self.stack.hidden, -1))

    def merge(self, module: LayerModule, outputs: list[Array]) -> list[Array]:
        return [_merger(module, "", _joined(module.norm["norm"](outputs[-1])))]

    @property
    def _merged_width(self) -> int:
        return self.stack.hidden * self.processor.merge**2

    def _merger_linears(self, prefix: str, hidden: int) -> dict[str, Spec]:
        width = self._merged_width
        return {
            f"{prefix}up": Spec((width, width), ("mlp", "embed")),
            f"{prefix}down": Spec((hidden, width), ("embed", "mlp")),
        }


@dataclass(frozen=True, kw_only=True)
class Qwen3Tower(QwenTower):
    """The tower of Qwen3-VL and Qwen3.5 adds a learned table of positions, which it stretches over each image."""

    positions: int
    taps: int = 0  # So many of the stack's first groups each feed a layer of the decoder, which is DeepStack.

    @property
    def levels(self) -> int:
        return 1 + self.taps

    def parameters(self, hidden: int) -> dict[str, Spec]:
        table = Spec((self.positions, self.stack.hidden), (None, "embed"))
        return super().parameters(hidden) | {"embed.bias": vector(self.stack.hidden), "positions.weight": table}

    def linears(self, hidden: int) -> dict[str, Spec]:
        specs = super().linears(hidden)
        for tap in range(self.taps):
            specs |= self._merger_linears(f"tap{tap}.", hidden)
        return specs

    def norms(self) -> dict[str, BlockSettings]:
        merged = replace(self.stack, hidden=self._merged_width)
        return super().norms() | {f"tap{tap}.norm": merged for tap in range(self.taps)}

    def embed(self, module: LayerModule, patches: Patches) -> Array:
        x = super().embed(module, patches)
        return (x + module.parameter("embed.bias") + self._positions(module, patches)).astype(x.dtype)

    def merge(self, module: LayerModule, outputs: list[Array]) -> list[Array]:
        levels = super().merge(module, outputs)
        for tap in range(self.taps):
            levels.append(_merger(module, f"tap{tap}.", module.norm[f"tap{tap}.norm"](_joined(outputs[tap]))))
        return levels

    def _positions(self, module: LayerModule, patches: Patches) -> Array:
        """Interpolate the table bilinearly, with its corners on the image's.

        This is a product, because a gather's gradient is a slow scatter.
        """
        import jax.numpy as jnp

        from tpu_engine.models.modules import project

        side = math.isqrt(self.positions)

        def weights(place: Array, size: Array) -> Array:
            in_table = place * (side - 1) / jnp.maximum(size - 1, 1)
            return jnp.maximum(1 - jnp.abs(in_table[..., None] - jnp.arange(side)), 0)

        by_cell = weights(patches.row, patches.height)[..., None] * weights(patches.column, patches.width)[..., None, :]
        shares = by_cell.reshape(*patches.row.shape, -1).astype(module.setup.dtype)
        return project(shares, module.parameter("positions.weight").T)


def _joined(x: Array) -> Array:
    return x.reshape(*x.shape[:2], -1)


def _merger(module: LayerModule, prefix: str, x: Array) -> Array:
    from tpu_engine.models.modules import ACTIVATIONS

    return module.linear[f"{prefix}down"](ACTIVATIONS["gelu"](module.linear[f"{prefix}up"](x)))
