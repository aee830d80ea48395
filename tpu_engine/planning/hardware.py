"""A plan is for a TPU slice, or for the GPUs of one host."""

from dataclasses import dataclass

from tpu_engine.errors import BadInput
from tpu_engine.hardware.specs import H100, PlannedChip
from tpu_engine.planning.slice_types import SliceType


@dataclass(frozen=True)
class GpuHost:
    """This host has so many H100s."""

    chips: int

    @classmethod
    def named(cls, name: str) -> "GpuHost":
        known = {host.name: host for host in GPU_HOSTS}
        if name.lower() not in known:
            raise BadInput(f"cannot plan for the GPU {name}; name one of {', '.join(known)}")
        return known[name.lower()]

    @property
    def chip(self) -> PlannedChip:
        return H100

    @property
    def devices(self) -> int:
        return self.chips

    @property
    def name(self) -> str:
        return "h100" if self.chips == 1 else f"h100x{self.chips}"


GPU_HOSTS = [GpuHost(chips) for chips in (1, 2, 4, 8)]
Hardware = SliceType | GpuHost


def hardware_named(name: str) -> Hardware:
    """Return the hardware that has this name in a plan."""
    return next((host for host in GPU_HOSTS if host.name == name), None) or SliceType.named(name)


def platform_of(hardware: Hardware) -> str:
    return "gpu" if isinstance(hardware, GpuHost) else "tpu"


def larger_than(hardware: Hardware) -> list[Hardware]:
    """List the larger slices or hosts that have the same chip, smallest first."""
    sizes = SliceType.all_of(hardware.generation) if isinstance(hardware, SliceType) else GPU_HOSTS
    return [each for each in sizes if each.chips > hardware.chips]
