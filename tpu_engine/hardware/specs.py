"""This is the one table of accelerators and their published figures. It loads no JAX."""

from dataclasses import dataclass

# Programs may use this share of a GPU's memory. The rest is for CUDA's context, its libraries and NCCL's buffers.
GPU_MEMORY_SHARE = 0.92


@dataclass(frozen=True, kw_only=True)
class Chip:
    """The figures are of one of JAX's devices, which is a whole chip unless `devices_per_chip` says otherwise."""

    tflops: float | None = None  # The peak is for dense bfloat16. It is None for a chip that we do not know.
    # The attention kernel takes at most this many queries at once. The size has not been timed on a TPU.
    splash_block: int = 512
    scoped_vmem_mib: int = 16  # The compiler gives one kernel this much of a TPU's fast memory.
    compute_capability: float = 0  # Only NVIDIA's GPUs have one: Ampere's is 8, and Hopper's is 9.

    @property
    def largest_cudnn_head(self) -> int:
        """Return the size of the largest head that cuDNN's attention trains on this chip, or 0 if it does not run."""
        if self.compute_capability < 8:
            return 0
        return 256 if self.compute_capability == 9 else 128


@dataclass(frozen=True, kw_only=True)
class PlannedChip(Chip):
    """A plan can be made for this chip."""

    device_kind: str  # JAX calls it this.
    tflops: float
    usable_gib: float  # Programs can use this much HBM.
    # A chip reads its HBM, and gathers from its neighbours, at so many GB a second. Only estimates of time use them.
    memory_gb: float
    link_gb: float
    devices_per_chip: int = 1


@dataclass(frozen=True, kw_only=True)
class TpuChip(PlannedChip):
    generation: str  # The names of its slices start with this.
    # Its slices have this many dimensions. The names of three-dimensional ones count cores, two to a chip.
    dimensions: int
    gke_accelerator: str  # Its nodes in GKE have this label.


UNKNOWN_CHIP = Chip()
V4 = TpuChip(
    generation="v4",
    device_kind="TPU v4",
    tflops=275,
    usable_gib=30.75,
    memory_gb=1200,
    link_gb=270,
    dimensions=3,
    gke_accelerator="tpu-v4-podslice",
)
V5E = TpuChip(
    generation="v5e",
    device_kind="TPU v5 lite",
    tflops=197,
    usable_gib=15.75,
    memory_gb=819,
    link_gb=90,
    dimensions=2,
    gke_accelerator="tpu-v5-lite-podslice",
)
V5P = TpuChip(
    generation="v5p",
    device_kind="TPU v5",
    tflops=459,
    usable_gib=95,
    memory_gb=2460,
    link_gb=540,
    dimensions=3,
    gke_accelerator="tpu-v5p-slice",
)
V6E = TpuChip(
    generation="v6e",
    device_kind="TPU v6 lite",
    tflops=918,
    usable_gib=31.25,
    memory_gb=1640,
    link_gb=180,
    dimensions=2,
    splash_block=1024,
    scoped_vmem_mib=32,
    gke_accelerator="tpu-v6e-slice",
)
TPU7X = TpuChip(
    generation="tpu7x",
    device_kind="TPU7x",
    tflops=2307 / 2,
    usable_gib=94.5,  # This is an estimate, out of 96.
    memory_gb=7380 / 2,
    link_gb=270,
    dimensions=3,
    devices_per_chip=2,
    splash_block=1024,
    scoped_vmem_mib=32,
    gke_accelerator="tpu7x",
)
H100 = PlannedChip(
    device_kind="NVIDIA H100 80GB HBM3",
    tflops=989,
    usable_gib=round(79.2 * GPU_MEMORY_SHARE, 1),
    memory_gb=3352,
    link_gb=450,
    compute_capability=9,
)

# A key is the start of JAX's `device_kind`, and the first match counts.
CHIPS = {
    "TPU v4": V4,
    "TPU v5 lite": V5E,
    "TPU v5e": V5E,
    "TPU v5": V5P,
    "TPU v6 lite": V6E,
    "TPU v6e": V6E,
    "TPU7x": TPU7X,
    "NVIDIA A100": Chip(tflops=312, compute_capability=8),
    "NVIDIA H100 80GB HBM3": H100,
    "NVIDIA H200": Chip(tflops=989, compute_capability=9),
}
TPU_CHIPS = {chip.generation: chip for chip in CHIPS.values() if isinstance(chip, TpuChip)}


def chip_named(device_kind: str) -> Chip:
    return next((chip for start, chip in CHIPS.items() if device_kind.startswith(start)), UNKNOWN_CHIP)
