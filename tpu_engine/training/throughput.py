"""Tokens a second, model FLOPs utilisation and device memory."""

import math
import resource
import sys

import jax

from tpu_engine.hardware.specs import generation
from tpu_engine.model import Model
from tpu_engine.models.architecture import ENCODER, STACKED, Architecture, linears, mlp_linears, stacks

QUEUED_SECONDS_AT_PEAK, MOST_QUEUED = 1.5, 16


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


def steps_between_waits(model: Model, tokens: int) -> int:
    """The devices idle for a moment whenever the host waits for them, to read metrics and to hear of a stop.

    So short steps are queued for a few seconds on end. This is arithmetic, not a timing, as all hosts must agree.
    """
    peak = _peak_flops(model)
    if peak is None or model.recipe.method == "grpo":  # The host grades each step's answers.
        return 1
    return max(1, min(MOST_QUEUED, int(peak * QUEUED_SECONDS_AT_PEAK / step_flops(model, tokens, tokens, 0))))


def _peak_flops(model: Model) -> float | None:
    tflops = generation(model.setup.mesh).tflops
    return tflops and tflops * 1e12 * model.setup.mesh.size


def speed(model: Model, tokens: float, flops: float, seconds: float) -> dict[str, float | None]:
    device, peak = jax.local_devices()[0], _peak_flops(model)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "seconds": seconds,
        "tokens_per_second": tokens / seconds,
        "mfu": peak and flops / seconds / peak,
        "peak_memory_gib": (device.memory_stats() or {}).get("peak_bytes_in_use", resident) / 2**30,
    }
