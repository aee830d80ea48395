"""The table of docs/performance.md: the bytes that a device's collectives give for each token of 64 answers.

JAX_PLATFORMS=cpu python -m benchmarks.sampling_traffic [NUMBER ...]

Each model has the layout that the plan's arithmetic picks for GRPO. A TPU's program is compiled for simulated devices,
and an H100's by XLA's GPU compiler. It fails if a token moves more than the limit, or if a program does not fit.
"""

import sys
from dataclasses import replace
from typing import NamedTuple

import jax

from benchmarks.hlo_counts import Counts, a_trip
from benchmarks.shapes import config_of
from tpu_engine.generation.sampler import Shape
from tpu_engine.generation.sequences import Sampling
from tpu_engine.models.setup import Setup
from tpu_engine.planning.estimate import HEADROOM, Estimate
from tpu_engine.planning.hardware import GpuHost, hardware_named
from tpu_engine.planning.programs.compiler import compile_only_devices, compiler_options, model_for
from tpu_engine.planning.programs.sampling import SamplingParts
from tpu_engine.planning.workload import Workload
from tpu_engine.recipe import Recipe
from tpu_engine.weights.loading import AbstractWeights

LIMIT_MB = 300
PROMPTS = Shape(prompts=16, longest=256)
SAMPLING = Sampling(256, (0,), temperature=1.0, top_k=50, top_p=0.95, group=4)


class Case(NamedTuple):
    source: str
    hardware: str
    model: dict[str, object]


LORA: dict[str, object] = {"lora": {"rank": 16}}
CASES = [
    Case("meta-llama/Llama-3.1-8B-Instruct", "v6e-16", {}),
    Case("meta-llama/Llama-3.1-70B", "v6e-16", LORA),
    Case("Qwen/Qwen3.5-27B", "v5e-8", LORA),
    Case("Qwen/Qwen3.5-35B-A3B", "v5e-8", LORA),
    Case("Qwen/Qwen3.5-35B-A3B", "v6e-16", LORA),
    Case("google/gemma-4-26B-A4B-it", "v6e-16", LORA),
    Case("Qwen/Qwen3.5-122B-A10B", "h100x8", LORA),
    Case("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "v5e-8", LORA),
    Case("zai-org/GLM-4.7-Flash", "v5e-8", LORA),
    Case("defaults/qwen4", "v5e-8", LORA),
]


def a_token(setup: Setup, weights: AbstractWeights, sampling: Sampling, shape: Shape, **options: object) -> Counts:
    (visit,) = SamplingParts(setup, weights, sampling, shape).visit()
    return a_trip(visit.lowered.compile(options).as_text() or "")


def workload_of(case: Case) -> Workload:
    recipe = Recipe.model_validate(
        {
            "method": "grpo",
            "model": {"source": case.source, "dtype": "bfloat16", "attention": "blockwise", **case.model},
            "data": {"max_length": 512, "max_completion_length": SAMPLING.max_new_tokens},
            "grpo": {"group_size": SAMPLING.group},
            "train": {"batch_size": PROMPTS.prompts},
        }
    )
    return Workload(recipe, config_of(case.source), PROMPTS.prompts, PROMPTS.longest)


def check(case: Case) -> bool:
    """Print a case's row of the table, and tell whether it is within the limit."""
    work = workload_of(case)
    hardware = hardware_named(case.hardware)
    estimate = Estimate(work, hardware)
    room = HEADROOM * hardware.chip.usable_gib
    strategy = next(each for each in estimate.strategies() if max(estimate.peaks(each).values()) <= room)
    if isinstance(hardware, GpuHost):
        model = model_for(work, strategy, compile_only_devices(hardware))
    else:  # The CPU's compiler widens the collectives of bfloat16, and leaves those of float16 alone.
        model = model_for(work, strategy, jax.devices()[: hardware.devices])
        model = replace(model, setup=replace(model.setup, dtype="float16"))
    token = a_token(model.setup, model.frozen() | model.trained(), SAMPLING, PROMPTS, **compiler_options(hardware))
    megabytes = token.collective_bytes / 1e6
    cells = [
        f"{case.source.partition('/')[2]}, {'LoRA' if case.model else 'in full'}",
        case.hardware,
        ", ".join(f"{name} {size}" for name, size in strategy.mesh.items() if size > 1),
        f"{megabytes:.0f}",
        f"{max(estimate.peaks(strategy).values()):.1f} of {hardware.chip.usable_gib:.1f}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return 0 < megabytes <= LIMIT_MB


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 16)
    chosen = [CASES[int(number)] for number in sys.argv[1:]] or CASES
    failed = [case.source for case in chosen if not check(case)]
    sys.exit(f"over the limit: {', '.join(failed)}" if failed else 0)
