"""The one table of accelerators and their published figures. It loads no JAX."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Chip:
    tflops: float | None = None  # In dense bfloat16. None for a chip that we do not know.
    splash_block: int = 512  # The attention kernel's block of queries. It has not been timed on a TPU.


@dataclass(frozen=True, kw_only=True)
class TpuChip(Chip):
    generation: str  # As in the names of its slices.
    tflops: float
    usable_gib: float  # Of HBM.
    link_gb: float  # A second, that a chip can gather from its neighbours. Only estimates of time use it.
    dimensions: int  # Of its slices. The names of three-dimensional ones count cores, two to a chip.


# By the start of JAX's `device_kind`; the first match counts.
CHIPS = {
    "TPU v4": TpuChip(generation="v4", tflops=275, usable_gib=30.75, link_gb=270, dimensions=3),
    "TPU v5 lite": TpuChip(generation="v5e", tflops=197, usable_gib=15.75, link_gb=90, dimensions=2),
    "TPU v5": TpuChip(generation="v5p", tflops=459, usable_gib=95, link_gb=540, dimensions=3),
    "TPU v6 lite": TpuChip(
        generation="v6e", tflops=918, usable_gib=31.25, link_gb=180, dimensions=2, splash_block=1024
    ),
    "NVIDIA A100": Chip(tflops=312),
    "NVIDIA H100 80GB HBM3": Chip(tflops=989),
    "NVIDIA H200": Chip(tflops=989),
}
TPU_CHIPS = {chip.generation: chip for chip in CHIPS.values() if isinstance(chip, TpuChip)}


def chip_named(device_kind: str) -> Chip:
    return next((chip for start, chip in CHIPS.items() if device_kind.startswith(start)), Chip())
