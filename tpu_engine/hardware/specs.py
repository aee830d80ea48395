"""What differs between accelerators. The block sizes have not been timed on a TPU."""

from dataclasses import dataclass

from jax.sharding import Mesh


@dataclass(frozen=True)
class Generation:
    tflops: float | None = None  # Of one chip, in dense bfloat16.
    splash_block: int = 512


# By the start of JAX's `device_kind`; the first match counts.
GENERATIONS = {
    "TPU v4": Generation(275),
    "TPU v5 lite": Generation(197),
    "TPU v5": Generation(459),
    "TPU v6 lite": Generation(918, 1024),
    "NVIDIA A100": Generation(312),
    "NVIDIA H100 80GB HBM3": Generation(989),
    "NVIDIA H200": Generation(989),
}


def generation(mesh: Mesh) -> Generation:
    kind = mesh.devices.flat[0].device_kind
    return next((found for name, found in GENERATIONS.items() if kind.startswith(name)), Generation())
