"""A step's speed is logged as tokens a second and model FLOPs utilisation, beside the device's memory."""

import resource
import sys

import jax

from tpu_engine.hardware.sharding import chip_of
from tpu_engine.models.spec.cost import ModelCost
from tpu_engine.models.spec.lora import weights_per_token
from tpu_engine.weights.sharded_model import ShardedModel

QUEUED_SECONDS_AT_PEAK = 1.5
MOST_QUEUED = 16


def step_flops(model: ShardedModel, tokens: float, supervised: float, attended: float) -> float:
    """Count the arithmetic that a step of this model needs, as MFU counts it."""
    # A lookup is no product, and the head's is counted for the supervised tokens alone.
    tables = ("embed.weight", "head.weight")
    specs = {name: spec for name, spec in model.added_specs().items() if name not in tables}
    added = weights_per_token(model.setup.arch, specs)
    frozen = model.recipe.model.lora is not None
    return ModelCost.of(model.setup.arch).step_flops(tokens, supervised, attended, added, frozen)


def steps_between_waits(model: ShardedModel, tokens: int) -> int:
    """Count the steps that the host queues before it waits for the devices, to read metrics and to hear of a stop.

    The devices idle for a moment at each wait, so short steps are queued for a few seconds on end. This is arithmetic,
    not a timing, as all hosts must agree.
    """
    peak = _peak_flops(model)
    if peak is None:
        return 1
    return max(1, min(MOST_QUEUED, int(peak * QUEUED_SECONDS_AT_PEAK / step_flops(model, tokens, tokens, 0))))


def _peak_flops(model: ShardedModel) -> float | None:
    tflops = chip_of(model.setup.mesh).tflops
    return None if tflops is None else tflops * 1e12 * model.setup.mesh.size


def _peak_memory_bytes() -> int:
    """Return a device's peak memory or, on a CPU, the process's."""
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", resident)


def speed(model: ShardedModel, tokens: float, flops: float, seconds: float) -> dict[str, float | None]:
    """Return the columns of a row of metrics that say how fast its step was."""
    peak = _peak_flops(model)
    return {
        "seconds": seconds,
        "tokens_per_second": tokens / seconds,
        "mfu": None if peak is None else flops / seconds / peak,
        "peak_memory_gib": _peak_memory_bytes() / 2**30,
    }
