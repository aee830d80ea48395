"""Plans each bundled recipe for the slice that it names, and some large LoRA runs, with full rows.

JAX_PLATFORMS=cpu python -m benchmarks.recipes [NAME ...]

It fails unless every program lowers with its kernels within VMEM, the plan fits, and the step saves no weights for its
gradient. With the tpu extra the programs are compiled too.
"""

import importlib.util
import re
import sys
from dataclasses import replace
from pathlib import Path

import jax

from benchmarks.shapes import config_of
from tpu_engine.hardware.sharding import absent_tpu_mesh
from tpu_engine.methods.registry import method_of
from tpu_engine.models.families import for_images
from tpu_engine.planning.programs.compiler import model_on
from tpu_engine.planning.programs.lowering import inspect
from tpu_engine.planning.programs.run import Programs
from tpu_engine.planning.search import describe, plan
from tpu_engine.planning.slice_types import SliceType
from tpu_engine.planning.strategies import Strategy
from tpu_engine.planning.workload import Workload
from tpu_engine.protocol.stages.plan import PlanJob, PlanRequest
from tpu_engine.recipe.reader import bundled, load_recipe

HAS_COMPILER = bool(importlib.util.find_spec("libtpu"))
LORA = {"model.lora.rank": 16, "train.optimizer": "adamw", "data.max_length": 2048, "compute.mesh": "auto"}
LORA_70B = LORA | {"model.source": "meta-llama/Llama-3.1-70B"}
INT8_70B = LORA_70B | {"model.quantize": "int8", "train.batch_size": 8, "data.max_length": 1024}
INT4_9B = LORA | {"model.source": "Qwen/Qwen3.5-9B", "model.quantize": "int4", "train.batch_size": 1}
OTHERS = {
    "70b-lora": ("v5e-16", LORA_70B | {"train.batch_size": 16}),
    "70b-int8": ("v5e-8", INT8_70B),
    "9b-int4": ("v5e-1", INT4_9B),
    "glm-4.7-flash": ("v5e-8", LORA | {"model.source": "zai-org/GLM-4.7-Flash", "train.batch_size": 8}),
    "qwen4": ("v5e-8", LORA | {"model.source": "defaults/qwen4", "train.batch_size": 8}),
    "muse-glimmer": ("v5e-8", LORA | {"model.source": "defaults/muse_glimmer", "train.batch_size": 8}),
}


def slice_of(name: str) -> str | None:
    """Name the slice that a bundled recipe is sized for. A recipe for a CPU has none."""
    found = re.search(r"sized for a (v\w+-\d+)", Path(bundled()[name]).read_text())
    return found[1] if found else None


def saved_arrays(work: Workload, tpu: SliceType, strategy: Strategy) -> list[jax.ShapeDtypeStruct]:
    model = model_on(work, strategy, absent_tpu_mesh(strategy.mesh, tpu.chip))
    return inspect(Programs(work, model).parts("train")[0].traced).saved


def saved_weights(work: Workload, tpu: SliceType, strategy: Strategy) -> list[jax.ShapeDtypeStruct]:
    """List the matrices that the step saves for each layer, and that do not grow with its rows as activations do."""
    rows = 2 * (work.rows + strategy.accumulation * tpu.devices)
    train = work.recipe.train.model_copy(update={"batch_size": rows})
    larger = replace(work, rows=rows, recipe=work.recipe.model_copy(update={"train": train}))
    pairs = zip(saved_arrays(work, tpu, strategy), saved_arrays(larger, tpu, strategy), strict=True)
    return [few for few, many in pairs if few.shape == many.shape and sum(size > 1 for size in few.shape[1:]) > 1]


def check(name: str) -> bool:
    """Print a recipe's plan as a row of a table, and tell whether all is well with it."""
    tpu, overrides = OTHERS.get(name) or (slice_of(name), {})
    recipe = load_recipe("llama-3.2-1b-quotes" if name in OTHERS else name, overrides)
    config = for_images(config_of(recipe.model.source), recipe.expects_images)
    resident = [config_of(other.source) for other in method_of(recipe).other_models(recipe)]
    mesh = recipe.compute.mesh
    request = PlanRequest(tpu=tpu, config=config, resident=resident, mesh=mesh, compile=HAS_COMPILER, lower=True)
    found = plan(PlanJob(recipe=recipe, plan=request))
    strategy = Strategy(**found.mesh, accumulation=found.accumulation, remat=found.remat)
    weights = saved_weights(describe(recipe, request, None), SliceType.named(tpu), strategy)

    programs = found.programs.values()
    cells = [
        name,
        tpu,
        strategy.in_words(),
        f"{max(program.peak_hbm_gib for program in programs):.1f} of {found.usable_hbm_gib:g}",
        f"{found.programs['train'].saved_gib or 0:.1f}",
        f"{max(program.kernel_vmem_mib or 0 for program in programs):.1f}",
    ]
    print(f"| {' | '.join(cells)} |", *found.notes, *found.suggestions, *weights, file=sys.stderr, flush=True)
    return found.lowered and found.fits and not found.notes and not weights


if __name__ == "__main__":
    names = sys.argv[1:] or [*sorted(filter(slice_of, bundled())), *OTHERS]
    failed = [name for name in names if not check(name)]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
