"""A model is made of two things: its static setup, and its weights."""

from dataclasses import dataclass

from jax import Array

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
