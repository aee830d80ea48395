"""A workload has the models, the rows and the programs of a run, as far as they decide its memory and time."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp

from tpu_engine.data.images.columns import IMAGE_TILE
from tpu_engine.data.images.processor import ImageLimit
from tpu_engine.data.rows import Rows
from tpu_engine.generation.sequences import Sampling
from tpu_engine.hardware.sharding import round_up
from tpu_engine.methods.objective import objective_for
from tpu_engine.methods.registry import longest_prompt, method_of
from tpu_engine.models.cache import cache_specs
from tpu_engine.models.families import Config, architecture, for_images, is_for_images
from tpu_engine.models.layers.kind import count_weights
from tpu_engine.models.spec.architecture import Architecture
from tpu_engine.models.spec.cost import ModelCost
from tpu_engine.models.spec.frozen_formats import FrozenFormat, device_bytes
from tpu_engine.models.spec.lora import adapter_specs
from tpu_engine.models.spec.shapes import CacheSize, Spec
from tpu_engine.models.spec.weight_specs import is_vision, weight_specs
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.data import Data
from tpu_engine.training.optimizer import state_bytes_per_weight


class Resident(NamedTuple):
    """A resident model lies on the chips beside the one that trains."""

    config: Config
    frozen_format: FrozenFormat


class ImageSizes(NamedTuple):
    in_row: int  # A row has room for so many image tokens.
    largest: int  # No image has more.

    @classmethod
    def of(cls, rows: Rows) -> "ImageSizes | None":
        return cls(rows.images.shape.tokens, rows.images.largest) if rows.images else None

    @classmethod
    def of_full_rows(cls, data: Data, width: int) -> "ImageSizes":
        return cls(round_up(min(width, data.max_length), IMAGE_TILE), min(ImageLimit.of(data).tokens, width))


@dataclass(frozen=True)
class Workload:
    """A workload is what a recipe asks of its devices, whichever those are."""

    recipe: Recipe
    config: Config
    rows: int
    prepared_width: int
    other_configs: tuple[Config, ...] = ()  # These describe the method's other models that stay on the chips.
    reference: Config | None = None  # This is the reference's config, if that is another model.
    images: ImageSizes | None = None  # Rows without images have none.

    @cached_property
    def width(self) -> int:
        """Return the width of the rows that the step trains on."""
        return method_of(self.recipe).row_width(self.recipe, self.prepared_width)

    @cached_property
    def residents(self) -> list[Resident]:
        method = method_of(self.recipe)
        quantize = next((other.quantize for other in method.other_models(self.recipe) if other.stays_loaded), None)
        found = [Resident(self._alike(config), quantize or "plain") for config in self.other_configs]
        if method.keeps_start_model(self.recipe):
            found.append(Resident(self.config, self.frozen_format))
        return found

    def _alike(self, config: Config) -> Config:
        return for_images(config, is_for_images(self.config))

    @cached_property
    def resident_bytes(self) -> float:
        return sum(
            device_bytes(architecture(config), frozen_format, self.itemsize) for config, frozen_format in self.residents
        )

    @cached_property
    def costs_in_loss(self) -> list[ModelCost]:
        """Return the costs of the other models that the loss runs."""
        count = len(objective_for(self.recipe).models_in_batch)
        return [ModelCost.of(architecture(self._alike(config))) for config in self.other_configs[:count]]

    @property
    def frozen_format(self) -> FrozenFormat:
        """Return the format in which the frozen base is held during training."""
        return self.recipe.model.quantize or "plain"

    @cached_property
    def frozen_bytes(self) -> float:
        if self.recipe.model.lora:
            return device_bytes(self.arch, self.frozen_format, self.itemsize)
        return self.itemsize * (self.cost.weights - self.trained)

    @property
    def trains_tower(self) -> bool:
        return self.recipe.model.vision == "trained"

    def patches(self, image_tokens: float) -> float:
        """Count the patches that the vision tower reads for so many image tokens."""
        return image_tokens * self.arch.vision.processor.merge**2 if self.arch.vision else 0

    @cached_property
    def trained_specs(self) -> dict[str, Spec]:
        if lora := self.recipe.model.lora:
            return adapter_specs(self.config, lora, self.trains_tower)
        return {
            name: spec for name, spec in weight_specs(self.arch).items() if self.trains_tower or not is_vision(name)
        }

    @cached_property
    def not_offloaded(self) -> float:
        """Count the weights that stay on the chips in export and evaluation."""
        return device_bytes(self.arch, "host", itemsize=1) if self.recipe.model.quantize else self.cost.weights

    @cached_property
    def programs(self) -> list[str]:
        """Name every program that the run compiles. Those that every step runs come first."""
        objective = objective_for(self.recipe)
        names = ["train"]
        if self.sampling:
            names.append("sample")
        if objective.trace_reference:
            names.append("reference")
        return [*names, "evaluate", "export"]

    @property
    def scores_while_training(self) -> bool:
        """Tell whether the reference works beside the training state, and not before that is loaded."""
        return "sample" in self.programs or bool(objective_for(self.recipe).sync_reference_every)

    @property
    def itemsize(self) -> int:
        return 4 if self.recipe.model.dtype == "float32" else 2

    @property
    def source_dtype(self) -> str:
        """Return the type of the converted weights, as the config states it. An adapter is merged in float32."""
        is_merged = self.recipe.model.adapter and not self.recipe.model.lora
        named = self.config.get("dtype") or self.config.get("torch_dtype")
        return "float32" if is_merged or named == "float32" else "bfloat16"

    @property
    def export_dtype(self) -> str:
        return self.source_dtype if self.recipe.export.dtype == "auto" else self.recipe.export.dtype

    @property
    def checkpoint_bytes(self) -> float:
        return (4 + self.optimizer_bytes) * self.trained

    @cached_property
    def optimizer_bytes(self) -> float:
        """The optimizer's state takes so many bytes for each trained weight."""
        return state_bytes_per_weight(self.recipe, self.trained_specs)

    @cached_property
    def arch(self) -> Architecture:
        return architecture(self.config)

    @cached_property
    def cost(self) -> ModelCost:
        return ModelCost.of(self.arch)

    @cached_property
    def trained(self) -> int:
        """Count the weights that train."""
        return count_weights(self.trained_specs)

    @cached_property
    def largest_weight(self) -> int:
        return max(math.prod(spec.shape) for spec in weight_specs(self.arch).values())

    @cached_property
    def largest_table(self) -> int:
        specs = weight_specs(self.arch)
        return max(math.prod(spec.shape) for name, spec in specs.items() if name.endswith("embed.weight"))

    @cached_property
    def reference_cost(self) -> ModelCost:
        return ModelCost.of(architecture(self._alike(self.reference))) if self.reference else self.cost

    @property
    def example_length(self) -> int:
        """Return the most tokens that one example can have."""
        return min(self.width, self.recipe.data.max_length)

    @property
    def longest_prompt(self) -> int:
        return min(longest_prompt(self.recipe, self.prepared_width), self.recipe.data.max_length)

    @cached_property
    def sampling(self) -> Sampling | None:
        """Say how each step samples, if it does."""
        return objective_for(self.recipe).sampling(self.recipe, (0,))

    @cached_property
    def cached_heads(self) -> list[int]:
        """List the numbers of heads in the cache's arrays. Devices that they leave over split its rows."""
        entries = cache_specs(self.arch, CacheSize(1, 1, "float32", False)).values()
        specs = [spec for entry in entries for spec in entry.values() if "rows" in spec.axes]
        return [dict(zip(spec.axes, spec.shape, strict=False)).get("heads", 1) for spec in specs]

    def cache_bytes(self, rows: int, new_tokens: int) -> int:
        """Count the bytes of the cache for so many answers to the longest prompt, on all devices together."""
        slots = self.longest_prompt + new_tokens
        size = CacheSize(rows, slots, "float32" if self.itemsize == 4 else "bfloat16", False)
        specs = [spec for entry in cache_specs(self.arch, size).values() for spec in entry.values()]
        return sum(math.prod(spec.shape) * jnp.dtype(spec.dtype).itemsize for spec in specs)
