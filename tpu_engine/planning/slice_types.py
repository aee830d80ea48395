"""The slices that can be planned for, and their chips."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from tpu_engine.errors import BadInput


class Chip(NamedTuple):
    usable_gib: float
    tflops: float  # Dense bfloat16.
    link_gb: float  # A second, that a chip can gather from its neighbours. Only estimates of time use it.
    dimensions: int  # Of its slices. The names of three-dimensional ones count cores, two to a chip.


CHIPS = {
    "v4": Chip(30.75, 275, 270, 3),
    "v5e": Chip(15.75, 197, 90, 2),
    "v5p": Chip(95, 459, 540, 3),
    "v6e": Chip(31.25, 918, 180, 2),
}


@dataclass(frozen=True)
class Slice:
    generation: str
    chips: int

    @classmethod
    def named(cls, name: str) -> "Slice":
        generation, _, count = re.sub("^v5litepod", "v5e", name).partition("-")
        known = cls.all_of(generation) if generation in CHIPS else []
        if not (found := [each for each in known if each.name == f"{generation}-{count}"]):
            choices = ", ".join(each.name for each in known) or "a slice of " + ", ".join(CHIPS)
            raise BadInput(f"cannot plan for the TPU {name}; name {'one of ' * bool(known)}{choices}")
        return found[0]

    @classmethod
    def all_of(cls, generation: str) -> list["Slice"]:
        powers = (0, *range(2, 9)) if CHIPS[generation].dimensions == 2 else range(2, 12)
        return [cls(generation, 2**power) for power in powers]

    @property
    def chip(self) -> Chip:
        return CHIPS[self.generation]

    @property
    def name(self) -> str:
        return f"{self.generation}-{self.chips * (self.chip.dimensions - 1)}"

    @property
    def topology(self) -> tuple[int, ...]:
        """As near a square or a cube as it can be."""
        power, count = self.chips.bit_length() - 1, self.chip.dimensions
        sides = tuple(2 ** ((power + i) // count) for i in range(count))
        return (2, 2, 1) if sides == (1, 2, 2) else sides


def plan_table(plan: dict[str, Any]) -> list[tuple[str, str]]:
    """A plan in words."""
    source = "by the TPU compiler" if plan["compiled"] else "by arithmetic"
    parts = ", ".join(f"{name.replace('_', ' ')} {size:.2f}" for name, size in plan["memory_gib"].items())
    rows = [
        (plan["tpu"], "fits" if plan["fits"] else "does not fit"),
        ("Peak HBM", f"{plan['peak_hbm_gib']:.2f} of {plan['usable_hbm_gib']} GiB a chip, {source}"),
        ("Of which", parts),
        (
            "Step",
            "{rows} rows of {width} tokens, accumulation {accumulation}, remat {remat}".format(**plan),
        ),
        ("Mesh", ", ".join(f"{axis} {size}" for axis, size in plan["mesh"].items())),
        ("Estimate", "{:.3g} to {:.3g} s for each update; not measured".format(*plan["estimated_step_seconds"])),
    ]
    return rows + [("Would fit", "; or ".join(plan["suggestions"]) or "no single change")] * (not plan["fits"])
