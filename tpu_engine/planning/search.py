"""The plan stage: the fastest layout that fits, or what to change if none does."""

import math
from typing import Any

from tpu_engine.data.rows import Rows
from tpu_engine.errors import BadInput
from tpu_engine.events import LogEvent, emit
from tpu_engine.job import Job
from tpu_engine.models.architecture import weight_specs
from tpu_engine.models.families import architecture
from tpu_engine.objectives.grpo import full_row
from tpu_engine.planning.compiler import peak_gib
from tpu_engine.planning.estimate import Layout, Work
from tpu_engine.planning.slice_types import Slice
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.compute import Compute
from tpu_engine.recipe.schema import Lora

MOST_COMPILED = 4
HEADROOM = 0.97  # For the batch that is loading, and for the runtime.


def plan(job: Job) -> dict[str, Any]:
    rows, asked = Rows(job.train_data) if job.train_data else None, job.plan
    recipe = job.recipe.model_copy(update={"compute": Compute(mesh=asked["mesh"])})
    work = describe(recipe, asked, Slice.named(asked["tpu"]), rows)
    if not (layouts := work.layouts()):
        raise BadInput(f"no mesh of {work.tpu.name} divides this model and train.batch_size / train.accumulation")
    usable, needs = work.tpu.chip.usable_gib, {layout: sum(work.memory(layout).values()) for layout in layouts}
    leanest = min(layouts, key=needs.__getitem__)
    layout, peak, bar, compiled = leanest, needs[leanest], usable, 0
    while needs[leanest] < 2 * usable and asked["compile"]:
        likely = (each for each in layouts if needs[each] <= bar and compiled < MOST_COMPILED - 1)
        layout = next(likely, leanest)
        emit(LogEvent(message=f"Compiling for {work.tpu.name}: {_words(layout)}."))
        peak, compiled = peak_gib(work, layout, rows), compiled + 1
        if peak <= HEADROOM * usable or layout == leanest:
            break
        bar = min(0.99, HEADROOM * usable / peak) * needs[layout]  # The arithmetic was out by this much.
    if not compiled:
        layout = next((each for each in layouts if needs[each] <= 0.8 * usable), leanest)
        peak = needs[layout]
    memory, fits = work.memory(layout), peak <= HEADROOM * usable
    state = memory["weights"] + memory["optimizer"]
    return {
        "tpu": work.tpu.name,
        "fits": fits,
        "compiled": bool(compiled),
        "peak_hbm_gib": peak,
        "usable_hbm_gib": usable,
        "memory_gib": {
            "weights": memory["weights"],
            "optimizer": memory["optimizer"],
            "gradients_and_activations": peak - state,
        },
        "mesh": layout.mesh,
        "accumulation": layout.accumulation,
        "remat": layout.remat,
        "rows": work.rows,
        "width": work.width,
        "estimated_step_seconds": work.seconds(layout),
        "suggestions": [] if fits else suggestions(work, asked, rows, max(1, peak / needs[layout])),
    }


def describe(recipe: Recipe, asked: dict[str, Any], tpu: Slice, rows: Rows | None) -> Work:
    """Without data, every row is taken to be full."""
    data, others = recipe.data, list(asked["resident"])
    width = rows.width if rows else data.max_length * (1 if recipe.method in ("sft", "grpo") else 2)
    if recipe.method == "grpo":
        width = full_row(recipe, min(width, data.max_length - data.completion_length))
        others += [asked["config"]] * bool(recipe.grpo.beta and not recipe.model.lora)
    resident = sum(math.prod(spec.shape) for config in others for spec in weight_specs(architecture(config)).values())
    return Work(
        recipe, asked["config"], tpu, min(recipe.train.batch_size, len(rows) if rows else 2**62), width, resident
    )


def suggestions(work: Work, asked: dict[str, Any], rows: Rows | None, error: float) -> list[str]:
    """Single changes that should fit, by arithmetic scaled by how far it was from the compiler."""

    def changed(section: str, **values: Any) -> Recipe:
        return work.recipe.model_copy(update={section: getattr(work.recipe, section).model_copy(update=values)})

    def fits(recipe: Recipe, tpu: Slice = work.tpu, rows: Rows | None = rows) -> bool:
        return error * describe(recipe, asked, tpu, rows).least_memory() <= HEADROOM * tpu.chip.usable_gib

    free = changed("train", accumulation=None, remat="auto").model_copy(update={"compute": Compute()})
    options = {
        "auto for compute.mesh, train.accumulation and train.remat": free,
        "model.lora": changed("model", lora=Lora()),
        "train.optimizer: adafactor": changed("train", optimizer="adafactor"),
    }
    found = [name for name, recipe in options.items() if recipe != work.recipe and fits(recipe)]
    lengths = (2**power for power in range(20, 6, -1) if 2**power < work.recipe.data.max_length)
    found += [f"data.max_length: {n}" for n in lengths if fits(changed("data", max_length=n), rows=None)][:1]
    larger = (tpu for tpu in Slice.all_of(work.tpu.generation) if tpu.chips > work.tpu.chips)
    return found + [f"{tpu.name}, the smallest slice that would do" for tpu in larger if fits(free, tpu)][:1]


def _words(layout: Layout) -> str:
    return ", ".join(f"{name} {value}" for name, value in vars(layout).items() if value != 1)
