"""What differs between accelerators. The TPU settings follow MaxText's published ones, and have not been timed."""

from dataclasses import dataclass, field
from typing import Any

from jax.sharding import Mesh


@dataclass(frozen=True)
class Generation:
    tflops: float | None = None  # Of one chip, in dense bfloat16.
    splash_block: int = 512
    compiler_options: dict[str, Any] = field(default_factory=dict)  # For the training step.


# By the start of JAX's `device_kind`; the first match counts. The flags that overlap gathers with arithmetic, which
# guides recommend, are the compiler's defaults.
GENERATIONS = {
    "TPU v4": Generation(275),
    "TPU v5 lite": Generation(197),
    "TPU v5": Generation(459),
    "TPU v6 lite": Generation(918, 1024, {"xla_tpu_scoped_vmem_limit_kib": "98304"}),
    "NVIDIA A100": Generation(312),
    "NVIDIA H100 80GB HBM3": Generation(989),
    "NVIDIA H200": Generation(989),
}


def generation(mesh: Mesh) -> Generation:
    kind = mesh.devices.flat[0].device_kind
    return next((found for name, found in GENERATIONS.items() if kind.startswith(name)), Generation())
