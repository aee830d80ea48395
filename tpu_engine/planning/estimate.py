"""A layout's memory and time by arithmetic. It only narrows the search: the compiler has the last word."""

import itertools
import math
from dataclasses import dataclass

from tpu_engine.models.architecture import STACKED, Architecture, weight_specs
from tpu_engine.models.families import Config, architecture
from tpu_engine.models.lora import adapter_specs
from tpu_engine.planning.slice_types import Slice
from tpu_engine.recipe import Recipe

GIB = 2**30
SHARE_OF_PEAK = (0.6, 0.3)  # A guess at the best and the worst that a chip's arithmetic runs at.
RECOMPUTED = {"none": 0.0, "dots": 0.05, "full": 1 / 3}


@dataclass(frozen=True)
class Layout:
    dp: int
    fsdp: int
    tp: int
    sp: int
    accumulation: int
    remat: str

    @property
    def mesh(self) -> dict[str, int]:
        return {"dp": self.dp, "fsdp": self.fsdp, "tp": self.tp, "sp": self.sp}


@dataclass(frozen=True)
class Work:
    recipe: Recipe
    config: Config
    tpu: Slice
    rows: int
    width: int
    resident: int  # Weights of other models that stay on the chips: reward models, and GRPO's start model.

    @property
    def arch(self) -> Architecture:
        return architecture(self.config)

    def counts(self) -> tuple[int, int, int]:
        """Weights in all, in one layer, and that train."""
        sizes = {name: math.prod(spec.shape) for name, spec in weight_specs(self.arch).items()}
        layer = sum(size for name, size in sizes.items() if name.startswith(STACKED)) // self.arch.layers
        lora = self.recipe.model.lora and adapter_specs(self.config, self.recipe.model.lora, False)
        return (
            sum(sizes.values()),
            layer,
            sum(math.prod(s.shape) for s in lora.values()) if lora else sum(sizes.values()),
        )

    def layouts(self) -> list[Layout]:
        """All that the recipe allows and that divide, fastest first."""
        train, chips, arch, found = self.recipe.train, self.tpu.chips, self.arch, []
        powers = [2**power for power in range(chips.bit_length())]
        meshes = [
            m for m in itertools.product(powers, repeat=4) if math.prod(m) == chips and arch.heads % (m[2] * m[3]) == 0
        ]
        if self.recipe.compute.mesh:
            meshes = [tuple(self.recipe.compute.mesh.sizes(chips).values())]
        splits = [n for n in range(1, train.batch_size + 1) if train.batch_size % n == 0]
        for (dp, fsdp, tp, sp), passes in itertools.product(
            meshes, [train.accumulation] if train.accumulation else splits
        ):
            if train.batch_size % (passes * dp * fsdp) == 0 and arch.hidden % fsdp == 0:
                found += [Layout(dp, fsdp, tp, sp, passes, r) for r in RECOMPUTED if train.remat in ("auto", r)]
        return sorted(found, key=lambda layout: (self.seconds(layout)[0], sum(self.memory(layout).values())))

    def memory(self, layout: Layout) -> dict[str, float]:
        """GiB a chip."""
        arch, (total, layer, trained) = self.arch, self.counts()
        size, parts = 4 if self.recipe.model.dtype == "float32" else 2, layout.fsdp * layout.tp * layout.sp
        tokens = math.ceil(self.rows / layout.accumulation / layout.dp / layout.fsdp) * self.width / layout.sp
        inner = (4 * arch.heads * arch.head_dim + 4 * arch.active_mlp) / layout.tp
        kept = {"full": arch.hidden, "dots": 2 * arch.hidden + 0.5 * inner, "none": 5 * arch.hidden + 0.8 * inner}[
            layout.remat
        ]
        gathered = (2 * layer + min(arch.vocab * arch.hidden, 2**28)) / layout.tp * (layout.fsdp * layout.sp > 1)
        gathered += total / layout.tp * (layout.remat == "none" and layout.fsdp * layout.sp > 1)
        found = {
            "weights": (4 * trained + size * (total * bool(self.recipe.model.lora) + self.resident)) / parts,
            "optimizer": {"adamw": 8, "lion": 4, "adafactor": 0}[self.recipe.train.optimizer] * trained / parts,
            "gradients": 4 * trained / parts * min(layout.accumulation, 2),
            "activations": size * (tokens * (arch.layers * kept + 2 * inner) + gathered),
        }
        return {name: value / GIB for name, value in found.items()}

    def seconds(self, layout: Layout) -> list[float]:
        """Of a step's update: the least and the most that we expect."""
        arch, (total, _, trained), chip = self.arch, self.counts(), self.tpu.chip
        tokens, used = self.rows * self.width / self.tpu.chips, total
        if arch.experts:
            used -= 3 * arch.layers * arch.hidden * (arch.experts.number * arch.mlp - arch.active_mlp)
        attention = 6 * arch.layers * arch.heads * arch.head_dim * min(self.width, self.recipe.data.max_length)
        flops = tokens * (4 * used + 2 * min(trained, used) + attention) * (1 + RECOMPUTED[layout.remat])
        # Gathering weights overlaps the arithmetic. Exchanging activations, for tp and sp, does not.
        gathers = layout.accumulation * (4 * total * (layout.fsdp * layout.sp > 1) + 4 * trained) / layout.tp
        exchanges = 2 * tokens * arch.layers * arch.hidden * (12 * (layout.tp - 1) + 8 * (layout.sp > 1))
        overlapped, exposed = (x / (chip.link_gb * 1e9) * (self.tpu.chips > 1) for x in (gathers, exchanges))
        arithmetic = (flops / (chip.tflops * 1e12 * share) for share in SHARE_OF_PEAK)
        return [max(x, overlapped) + exposed + 0.1 * overlapped for x in arithmetic]

    def least_memory(self) -> float:
        return min((sum(self.memory(layout).values()) for layout in self.layouts()), default=math.inf)
