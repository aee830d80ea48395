"""The table of docs/planning.md: each program's peak on H100s by XLA's GPU compiler, beside the planner's arithmetic.

JAX_PLATFORMS=cpu python -m benchmarks.gpu_memory [NUMBER ...]

It needs the gpu-compiler extra and no GPU. It fails if the arithmetic for a run is out of bounds, or a limit is passed.
"""

import sys
from typing import NamedTuple

from benchmarks.shapes import config_of
from tpu_engine.models.families import for_images
from tpu_engine.planning.plans import Plan
from tpu_engine.planning.search import plan
from tpu_engine.protocol.stages.plan import PlanJob, PlanRequest
from tpu_engine.recipe import Recipe, load_recipe

BOUNDS = (0.95, 1.3)  # The arithmetic must be within these multiples of the compiler's figure.
LORA = {"lora": {"rank": 16}}


class Case(NamedTuple):
    source: str
    gpus: str
    rows: int
    length: int
    remat: str
    model: dict[str, object]
    method: str = "sft"
    limit_gib: float | None = None  # Every case must also fit its GPUs.
    bundled: str | None = None  # The rest of its recipe is this one's.


CASES = [
    Case("meta-llama/Llama-3.1-8B-Instruct", "h100", 4, 8192, "full", LORA, limit_gib=40),
    Case("meta-llama/Llama-3.1-8B-Instruct", "h100x8", 8, 4096, "dots", {}),
    Case("meta-llama/Llama-3.2-1B", "h100", 4, 2048, "none", {}),
    Case("meta-llama/Llama-3.2-1B", "h100", 8, 1024, "full", LORA, method="grpo"),
    Case("Qwen/Qwen3.5-9B", "h100", 4, 2048, "full", LORA, limit_gib=26),
    Case("Qwen/Qwen3.5-35B-A3B", "h100", 1, 2048, "full", LORA),
    Case("google/gemma-2-2b-it", "h100", 4, 2048, "dots", LORA, method="dpo"),
    Case("google/gemma-4-26B-A4B-it", "h100", 2, 2048, "dots", LORA),
    Case("openai/gpt-oss-20b", "h100", 2, 2048, "none", LORA),
    Case("google-t5/t5-large", "h100", 16, 1024, "full", {}),
    Case("Qwen/Qwen3.5-9B", "h100", 8, 2048, "full", LORA, bundled="qwen3.5-9b-formulas"),
    Case("google/gemma-4-E4B-it", "h100", 8, 2048, "full", LORA, bundled="gemma-4-e4b-formulas"),
    Case("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "h100", 2, 2048, "full", LORA),
    Case("zai-org/GLM-4.7-Flash", "h100", 2, 2048, "full", LORA),
    Case("defaults/qwen4", "h100", 4, 2048, "full", LORA),
]


def planned(case: Case) -> Plan:
    recipe = Recipe.model_validate(
        {
            "method": case.method,
            "model": {"source": case.source, **case.model},
            "data": {"max_length": case.length},
            "train": {"batch_size": case.rows, "accumulation": 1, "remat": case.remat},
            "compute": {"mesh": {"fsdp": -1}},
        }
    )
    if case.bundled:
        recipe = load_recipe(
            case.bundled, {"train.accumulation": 1, "train.remat": case.remat, "compute.mesh.fsdp": -1}
        )
    config = for_images(config_of(case.source), recipe.expects_images)
    request = PlanRequest(tpu=case.gpus, config=config, mesh=recipe.compute.mesh)
    return plan(PlanJob(recipe=recipe, plan=request))


def check(case: Case) -> bool:
    """Print a case's row of the table, and tell whether it is within its bounds."""
    found = planned(case)
    programs = found.programs.values()
    peak = max(program.peak_hbm_gib for program in programs)
    ratio = max(program.estimated_hbm_gib for program in programs) / peak
    cells = [
        f"{case.bundled or case.source.partition('/')[2]}, {case.method}, {'LoRA' if case.model else 'in full'}",
        case.gpus,
        f"{case.rows} x {case.length:,}",
        case.remat,
        *(f"{name} {each.peak_hbm_gib:.1f} ({each.estimated_hbm_gib:.1f})" for name, each in found.programs.items()),
    ]
    print(f"| {' | '.join(cells[:4])} | {', '.join(cells[4:])} | {ratio:.2f} |", file=sys.stderr, flush=True)
    return found.compiled and found.fits and BOUNDS[0] <= ratio <= BOUNDS[1] and peak <= (case.limit_gib or peak)


if __name__ == "__main__":
    chosen = [CASES[int(number)] for number in sys.argv[1:]] or CASES
    failed = [case.source for case in chosen if not check(case)]
    sys.exit(f"out of bounds: {', '.join(failed)}" if failed else 0)
