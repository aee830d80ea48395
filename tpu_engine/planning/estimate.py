"""A layout's memory and time by arithmetic. It only narrows the search: the compiler has the last word."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

from tpu_engine.models.architecture import Architecture
from tpu_engine.models.cost import ModelCost
from tpu_engine.models.families import Config, architecture
from tpu_engine.models.layers.kind import count_weights
from tpu_engine.models.lora import adapter_specs
from tpu_engine.planning.slice_types import SliceType
from tpu_engine.recipe import Recipe

GIB = 2**30
# A guess at the share of its peak that a chip's arithmetic runs at.
BEST_SHARE_OF_PEAK = 0.6
WORST_SHARE_OF_PEAK = 0.3
RECOMPUTED = {"none": 0.0, "dots": 0.05, "full": 1 / 3}  # The arithmetic that each remat policy adds.
OPTIMIZER_BYTES = {"adamw": 8, "lion": 4, "adafactor": 0}  # For each trained weight.


@dataclass(frozen=True)
class StepLayout:
    """The settings that change a step's memory and speed, and not its result."""

    dp: int
    fsdp: int
    tp: int
    sp: int
    accumulation: int
    remat: str

    @property
    def mesh(self) -> dict[str, int]:
        return {"dp": self.dp, "fsdp": self.fsdp, "tp": self.tp, "sp": self.sp}

    @property
    def weight_shards(self) -> int:
        return self.fsdp * self.tp * self.sp

    @property
    def gathers_weights(self) -> bool:
        return self.fsdp * self.sp > 1


@dataclass(frozen=True)
class MemoryEstimate:
    """A chip's memory, in GiB."""

    weights: float
    optimizer: float
    gradients: float
    activations: float

    @property
    def total(self) -> float:
        return self.weights + self.optimizer + self.gradients + self.activations


@dataclass(frozen=True)
class Workload:
    """A recipe's training step on a slice."""

    recipe: Recipe
    config: Config
    tpu: SliceType
    rows: int
    width: int
    resident: int  # Weights of other models that stay on the chips: reward models, and GRPO's start model.

    @cached_property
    def arch(self) -> Architecture:
        return architecture(self.config)

    @cached_property
    def cost(self) -> ModelCost:
        return ModelCost.of(self.arch)

    @cached_property
    def trained(self) -> int:
        """The number of weights that train."""
        lora = self.recipe.model.lora
        return count_weights(adapter_specs(self.config, lora)) if lora else self.cost.weights

    def layouts(self) -> list[StepLayout]:
        """All that the recipe allows and that divide, fastest first."""
        train = self.recipe.train
        accumulations = [train.accumulation] if train.accumulation else range(1, train.batch_size + 1)
        remats = list(RECOMPUTED) if train.remat == "auto" else [train.remat]
        found = [
            StepLayout(dp, fsdp, tp, sp, accumulation, remat)
            for dp, fsdp, tp, sp in self._meshes()
            for accumulation in accumulations
            for remat in remats
            if train.batch_size % (accumulation * dp * fsdp) == 0 and self.arch.hidden % fsdp == 0
        ]
        return sorted(found, key=lambda layout: (self.seconds(layout, BEST_SHARE_OF_PEAK), self.memory(layout).total))

    def _meshes(self) -> list[tuple[int, ...]]:
        chips = self.tpu.chips
        if self.recipe.compute.mesh:
            return [tuple(self.recipe.compute.mesh.sizes(chips).values())]
        powers = [2**power for power in range(chips.bit_length())]
        return [
            (dp, fsdp, tp, sp)
            for dp, fsdp, tp, sp in itertools.product(powers, repeat=4)
            if dp * fsdp * tp * sp == chips and self.arch.heads % (tp * sp) == 0
        ]

    def memory(self, layout: StepLayout) -> MemoryEstimate:
        itemsize = 4 if self.recipe.model.dtype == "float32" else 2
        untrained = self.resident
        if self.recipe.model.lora:
            untrained += self.cost.weights
        trained_here = self.trained / layout.weight_shards
        tokens = math.ceil(self.rows / layout.accumulation / layout.dp / layout.fsdp) * self.width / layout.sp
        activations = tokens * self.cost.planned_activations(layout.remat, layout.tp) + self._gathered(layout)
        return MemoryEstimate(
            weights=(4 * trained_here + itemsize * untrained / layout.weight_shards) / GIB,
            optimizer=OPTIMIZER_BYTES[self.recipe.train.optimizer] * trained_here / GIB,
            gradients=4 * trained_here * min(layout.accumulation, 2) / GIB,  # A pass's, and the sum so far.
            activations=itemsize * activations / GIB,
        )

    def _gathered(self, layout: StepLayout) -> float:
        """The weights that a chip holds gathered at once: two layers and a part of the head, and without remat all."""
        if not layout.gathers_weights:
            return 0
        gathered = 2 * self.cost.weights_a_layer + min(self.arch.vocab * self.arch.hidden, 2**28)
        if layout.remat == "none":
            gathered += self.cost.weights
        return gathered / layout.tp

    def seconds(self, layout: StepLayout, share_of_peak: float) -> float:
        """The time of a step's update, if the arithmetic runs at this share of the chip's peak."""
        chip = self.tpu.chip
        tokens = self.rows * self.width / self.tpu.chips
        example_length = min(self.width, self.recipe.data.max_length)
        flops = tokens * self.cost.full_row_flops(example_length, self.trained) * (1 + RECOMPUTED[layout.remat])
        arithmetic = flops / (chip.tflops * 1e12 * share_of_peak)
        if self.tpu.chips == 1:
            return arithmetic
        # Moving weights overlaps the arithmetic. Exchanging activations does not.
        overlapped = self._weight_traffic(layout) / (chip.link_gb * 1e9)
        exposed = self._activation_traffic(layout, tokens) / (chip.link_gb * 1e9)
        return max(arithmetic, overlapped) + exposed + 0.1 * overlapped

    def _weight_traffic(self, layout: StepLayout) -> float:
        """The bytes that a chip moves in a step to gather weights and to sum gradients."""
        moved = self.trained
        if layout.gathers_weights:
            moved += self.cost.weights
        return layout.accumulation * 4 * moved / layout.tp

    def _activation_traffic(self, layout: StepLayout, tokens: float) -> float:
        """The bytes that a chip exchanges in a step for `tp` and `sp`."""
        exchanges = 12 * (layout.tp - 1)
        if layout.sp > 1:
            exchanges += 8
        return 2 * tokens * len(self.arch.layers) * self.arch.hidden * exchanges

    def least_memory(self) -> float:
        return min((self.memory(layout).total for layout in self.layouts()), default=math.inf)
