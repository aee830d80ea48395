"""The plan stage: the fastest layout that fits, or what to change if none does."""

from typing import Any, NamedTuple

from tpu_engine.data.rows import Rows
from tpu_engine.errors import BadInput
from tpu_engine.methods.method import method_of
from tpu_engine.models.cost import ModelCost
from tpu_engine.models.families import architecture
from tpu_engine.planning.compiler import peak_gib
from tpu_engine.planning.estimate import BEST_SHARE_OF_PEAK, WORST_SHARE_OF_PEAK, StepLayout, Workload
from tpu_engine.planning.plans import PeakMemory, Plan
from tpu_engine.planning.slice_types import SliceType
from tpu_engine.protocol.events import LogEvent, emit
from tpu_engine.protocol.job import Job, PlanRequest
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.compute import Compute
from tpu_engine.recipe.schema import Lora

MOST_COMPILED = 4
HEADROOM = 0.97  # For the batch that is loading, and for the runtime.
UNCOMPILED_HEADROOM = 0.8  # Wider, when only arithmetic chooses.


class _ChosenLayout(NamedTuple):
    layout: StepLayout
    peak_gib: float
    compiled: bool


def plan(job: Job) -> Plan:
    request = job.plan
    assert request
    rows = Rows(job.train_data) if job.train_data else None
    recipe = job.recipe.model_copy(update={"compute": Compute(mesh=request.mesh)})
    work = describe(recipe, request, SliceType.named(request.tpu), rows)
    layout, peak, compiled = _choose_layout(work, rows, request.compile)
    usable = work.tpu.chip.usable_gib
    fits = peak <= HEADROOM * usable
    estimate = work.memory(layout)
    return Plan(
        tpu=work.tpu.name,
        fits=fits,
        compiled=compiled,
        peak_hbm_gib=peak,
        usable_hbm_gib=usable,
        memory_gib=PeakMemory(
            weights=estimate.weights,
            optimizer=estimate.optimizer,
            gradients_and_activations=peak - (estimate.weights + estimate.optimizer),
        ),
        mesh=layout.mesh,
        accumulation=layout.accumulation,
        remat=layout.remat,
        rows=work.rows,
        width=work.width,
        estimated_step_seconds=(work.seconds(layout, BEST_SHARE_OF_PEAK), work.seconds(layout, WORST_SHARE_OF_PEAK)),
        suggestions=[] if fits else suggestions(work, request, rows, max(1, peak / estimate.total)),
    )


def _choose_layout(work: Workload, rows: Rows | None, may_compile: bool) -> _ChosenLayout:
    """The fastest layout that fits or, if none does, the one that needs the least memory."""
    needs = {layout: work.memory(layout).total for layout in work.layouts()}
    if not needs:
        raise BadInput(f"no mesh of {work.tpu.name} divides this model and train.batch_size / train.accumulation")
    usable = work.tpu.chip.usable_gib
    leanest = min(needs, key=lambda layout: needs[layout])

    def fastest_within(gib: float) -> StepLayout:
        return next((layout for layout, need in needs.items() if need <= gib), leanest)

    if not may_compile or needs[leanest] >= 2 * usable:
        layout = fastest_within(UNCOMPILED_HEADROOM * usable)
        return _ChosenLayout(layout, needs[layout], compiled=False)

    budget = usable
    for attempt in range(1, MOST_COMPILED + 1):
        layout = leanest if attempt == MOST_COMPILED else fastest_within(budget)
        emit(LogEvent(message=f"Compiling for {work.tpu.name}: {_in_words(layout)}."))
        peak = peak_gib(work, layout, rows)
        if peak <= HEADROOM * usable or layout == leanest:
            break
        budget = min(0.99, HEADROOM * usable / peak) * needs[layout]  # The arithmetic was out by this much.
    return _ChosenLayout(layout, peak, compiled=True)


def describe(recipe: Recipe, request: PlanRequest, tpu: SliceType, rows: Rows | None) -> Workload:
    """The recipe's step on a slice. Without data, every row is taken to be full."""
    count = min(recipe.train.batch_size, len(rows)) if rows else recipe.train.batch_size
    method = method_of(recipe)
    width = method.row_width(recipe, rows.width if rows else method.form.widest_row(recipe.data))
    others = list(request.resident)
    if method.keeps_start_model(recipe):
        others.append(request.config)
    resident = sum(ModelCost.of(architecture(config)).weights for config in others)
    return Workload(recipe, request.config, tpu, count, width, resident)


def suggestions(work: Workload, request: PlanRequest, rows: Rows | None, error: float) -> list[str]:
    """Single changes that should fit, by arithmetic scaled by how far it was from the compiler."""

    def changed(section: str, **values: Any) -> Recipe:
        return work.recipe.model_copy(update={section: getattr(work.recipe, section).model_copy(update=values)})

    def fits(recipe: Recipe, tpu: SliceType = work.tpu, rows: Rows | None = rows) -> bool:
        return error * describe(recipe, request, tpu, rows).least_memory() <= HEADROOM * tpu.chip.usable_gib

    all_auto = changed("train", accumulation=None, remat="auto").model_copy(update={"compute": Compute()})
    options = {
        "auto for compute.mesh, train.accumulation and train.remat": all_auto,
        "model.lora": changed("model", lora=Lora()),
        "train.optimizer: adafactor": changed("train", optimizer="adafactor"),
    }
    found = [name for name, recipe in options.items() if recipe != work.recipe and fits(recipe)]
    for length in (2**power for power in range(20, 6, -1)):
        if length < work.recipe.data.max_length and fits(changed("data", max_length=length), rows=None):
            found.append(f"data.max_length: {length}")
            break
    for tpu in SliceType.all_of(work.tpu.generation):
        if tpu.chips > work.tpu.chips and fits(all_auto, tpu):
            found.append(f"{tpu.name}, the smallest slice that would do")
            break
    return found


def _in_words(layout: StepLayout) -> str:
    return ", ".join(f"{name} {value}" for name, value in vars(layout).items() if value != 1)
