"""Tokens a second, model FLOPs utilisation and device memory."""

import math
import resource
import sys

import jax

from tpu_engine.model import Model
from tpu_engine.models.architecture import ENCODER, STACKED, Architecture, linears, mlp_linears, stacks

# Dense bfloat16 TFLOP/s of one chip, by the start of JAX's `device_kind`; the first match counts.
PEAK_TFLOPS = {
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v6 lite": 918,
    "NVIDIA A100": 312,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H200": 989,
}


def step_flops(model: Model, tokens: float, supervised: float, attended: float) -> float:
    """The arithmetic that a step needs. Padding, masked attention, recomputation and images do not count."""
    arch = model.setup.arch
    passes = 4 if model.recipe.model.lora else 6  # A frozen weight needs no gradient.
    sizes = {prefix: _weights_a_token(stack) for prefix, stack in stacks(arch).items()}
    # With an encoder, a token goes through one stack only.
    blocks = (
        sizes[ENCODER] * (tokens - supervised) + sizes[STACKED] * supervised
        if arch.encoder
        else sizes[STACKED] * tokens
    )
    added = sum(math.prod(spec.shape) for spec in model.added_specs().values())
    attention = 12 * arch.layers * arch.heads * arch.head_dim * attended
    return passes * (blocks + arch.vocab * arch.hidden * supervised) + 6 * added * tokens + attention


def _weights_a_token(arch: Architecture) -> int:
    used = [*linears(arch).values(), *list(mlp_linears(arch).values()) * (arch.experts.chosen if arch.experts else 0)]
    return arch.layers * sum(math.prod(spec.shape) for spec in used)


def speed(model: Model, tokens: float, flops: float, seconds: float) -> dict[str, float | None]:
    device = jax.local_devices()[0]
    peak = next((tflops for kind, tflops in PEAK_TFLOPS.items() if device.device_kind.startswith(kind)), None)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "seconds": seconds,
        "tokens_per_second": tokens / seconds,
        "mfu": peak and flops / seconds / (peak * 1e12 * model.setup.mesh.size),
        "peak_memory_gib": (device.memory_stats() or {}).get("peak_bytes_in_use", resident) / 2**30,
    }
