"""A model is made of two things: its static setup, and its weights."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import jax
from jax import Array

from tpu_engine.hardware.sharding import platform
from tpu_engine.models.inputs import ModuleSettings
from tpu_engine.models.spec.architecture import Architecture

Weights = dict[str, Array]
"""Arrays have their names from `weight_specs`, with LoRA's pairs beside them. A frozen stack may be a `Quantized`."""


@dataclass(frozen=True)
class Setup(ModuleSettings):
    """A setup holds everything about a model but its weights.

    It is hashable, so compiled functions take it as static.
    """

    arch: Architecture
    draft_format: str | None = None  # Weights that lie on the hosts fit the devices as such integers.

    def exact_products(self) -> AbstractContextManager[object]:
        """In this block a float32 model multiplies in float32. An accelerator would otherwise round both factors."""
        is_rounded = self.dtype == "float32" and platform(self.mesh) != "cpu"
        return jax.default_matmul_precision("highest") if is_rounded else nullcontext()
