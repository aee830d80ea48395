"""These types of TPU slice can be planned for, and asked of GKE."""

import re
from dataclasses import dataclass

from tpu_engine.errors import BadInput
from tpu_engine.hardware.specs import TPU_CHIPS, TpuChip


@dataclass(frozen=True)
class SliceType:
    generation: str
    chips: int

    @classmethod
    def named(cls, name: str) -> "SliceType":
        generation, _, count = re.sub("^v5litepod", "v5e", name).partition("-")
        if generation not in TPU_CHIPS:
            raise BadInput(f"cannot plan for the TPU {name}; name a slice of {', '.join(TPU_CHIPS)}")
        known = {each.name: each for each in cls.all_of(generation)}
        if f"{generation}-{count}" not in known:
            raise BadInput(f"cannot plan for the TPU {name}; name one of {', '.join(known)}")
        return known[f"{generation}-{count}"]

    @classmethod
    def all_of(cls, generation: str) -> list["SliceType"]:
        """List a generation's slices, smallest first."""
        powers = (0, *range(2, 9)) if TPU_CHIPS[generation].dimensions == 2 else range(2, 12)
        return [cls(generation, 2**power) for power in powers]

    @property
    def chip(self) -> TpuChip:
        return TPU_CHIPS[self.generation]

    @property
    def devices(self) -> int:
        """Count the slice's devices as JAX does."""
        return self.chips * self.chip.devices_per_chip

    @property
    def chips_per_host(self) -> int:
        """Count a host's chips. Up to eight in two dimensions are one host, and other slices have hosts of four."""
        return self.chips if self.chip.dimensions == 2 and self.chips <= 8 else 4

    @property
    def name(self) -> str:
        count = 2 * self.chips if self.chip.dimensions == 3 else self.chips
        return f"{self.generation}-{count}"

    @property
    def topology(self) -> tuple[int, ...]:
        """Count the chips along each side of a slice, which is as near a square or a cube as it can be."""
        power = self.chips.bit_length() - 1
        dimensions = self.chip.dimensions
        sides = tuple(2 ** ((power + i) // dimensions) for i in range(dimensions))
        return (2, 2, 1) if sides == (1, 2, 2) else sides

    @property
    def topology_name(self) -> str:
        return "x".join(map(str, self.topology))
