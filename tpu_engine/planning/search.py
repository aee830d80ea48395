"""The plan stage finds the fastest strategy that fits, or says what to change if none does."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tpu_engine.data.model_facts import context_of
from tpu_engine.data.rows import Rows
from tpu_engine.errors import BadInput
from tpu_engine.hardware.specs import TPU_CHIPS
from tpu_engine.methods.objective import objective_for
from tpu_engine.methods.registry import method_of, training_choices
from tpu_engine.models.families import is_for_images
from tpu_engine.planning.durations import BEST_SHARE_OF_PEAK, WORST_SHARE_OF_PEAK, Durations
from tpu_engine.planning.estimate import HEADROOM, Estimate
from tpu_engine.planning.examine import Examined, examine
from tpu_engine.planning.hardware import hardware_named
from tpu_engine.planning.plans import PeakMemory, Plan, ProgramMemory, RunTotal
from tpu_engine.planning.slice_types import SliceType
from tpu_engine.planning.strategies import Strategy
from tpu_engine.planning.suggestions import suggestions
from tpu_engine.planning.workload import ImageSizes, Workload
from tpu_engine.protocol.events import LogEvent, emit
from tpu_engine.protocol.stages.plan import PlanJob, PlanRequest
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.compute import Compute
from tpu_engine.recipe.defaults import DataSize, with_choices
from tpu_engine.training.row_order import total_steps

MAX_EXAMINED = 4
UNCOMPILED_HEADROOM = 0.8  # The margin is wider when no compiler confirms the choice.
NO_ROOM_FOR_ANSWERS = "The report's answers to held-out rows may not fit these devices, and are then left out"


class _ChosenStrategy(NamedTuple):
    strategy: Strategy
    programs: dict[str, Examined]


def plan(job: PlanJob) -> Plan:
    """Plan for a slice or a host of GPUs or, if the request names a generation, for its smallest slice that fits."""
    request = job.plan
    rows = Rows(job.train_data) if job.train_data else None
    work = describe(job.recipe.model_copy(update={"compute": Compute(mesh=request.mesh)}), request, rows)
    if request.tpu not in TPU_CHIPS:
        return _plan_for(Estimate(work, hardware_named(request.tpu)), request, rows)

    slices = [Estimate(work, tpu) for tpu in SliceType.all_of(request.tpu)]
    possible = [estimate for estimate in slices if estimate.strategies()] or slices
    usable = TPU_CHIPS[request.tpu].usable_gib
    for estimate in possible:
        if estimate is possible[-1] or estimate.least_memory() <= HEADROOM * usable:
            found = _plan_for(estimate, request, rows)
            if found.fits:
                break
    return found


def describe(recipe: Recipe, request: PlanRequest, rows: Rows | None) -> Workload:
    """Describe the recipe's work. Without data, every row is taken to be full."""
    size = DataSize(rows.examples, len(rows)) if rows else None
    recipe = with_choices(recipe, training_choices(recipe, request.config, size))
    count = min(recipe.train.rows, len(rows)) if rows else recipe.train.rows
    method = method_of(recipe)
    prepared_width = rows.width if rows else method.example_type.widest_row(recipe.data)
    images = ImageSizes.of(rows) if rows else None
    if rows is None and is_for_images(request.config):
        images = ImageSizes.of_full_rows(recipe.data, prepared_width)
    return Workload(recipe, request.config, count, prepared_width, tuple(request.resident), request.reference, images)


def _plan_for(estimate: Estimate, request: PlanRequest, rows: Rows | None) -> Plan:
    work = estimate.work
    hardware = estimate.hardware
    strategy, programs = _choose_strategy(estimate, request, rows)
    if request.hlo:
        _write_texts(programs, Path(request.hlo))

    estimated = estimate.peaks(strategy)
    peak = max(program.peak_gib for program in programs.values())
    training_peak = max(programs[name].peak_gib for name in ("train", "sample") if name in programs)
    fits = peak <= HEADROOM * hardware.chip.usable_gib
    answers_gib = estimate.shown_answers(strategy)
    has_room_for_answers = answers_gib <= HEADROOM * hardware.chip.usable_gib
    if has_room_for_answers and "evaluate" in programs:
        estimated["evaluate"] = max(estimated["evaluate"], answers_gib)
        programs["evaluate"] = replace(programs["evaluate"], peak_gib=max(programs["evaluate"].peak_gib, answers_gib))
    answer_notes = [NO_ROOM_FOR_ANSWERS] if fits and not has_room_for_answers else []
    step = estimate.memory(strategy)
    fastest = Durations(work, hardware, strategy, BEST_SHARE_OF_PEAK)
    slowest = Durations(work, hardware, strategy, WORST_SHARE_OF_PEAK)
    kernel_faults = dict.fromkeys(program.kernel_fault for program in programs.values() if program.kernel_fault)
    return Plan(
        tpu=hardware.name,
        fits=fits,
        compiled=programs["train"].is_compiled,
        lowered=all(program.is_lowered for program in programs.values()),
        peak_hbm_gib=training_peak,
        usable_hbm_gib=hardware.chip.usable_gib,
        memory_gib=PeakMemory(
            weights=step.weights,
            optimizer=step.optimizer,
            gradients_and_activations=training_peak - (step.weights + step.optimizer),
        ),
        mesh=strategy.mesh,
        accumulation=strategy.accumulation,
        remat=strategy.remat,
        rows=work.rows,
        width=work.width,
        estimated_step_seconds=(fastest.update(), slowest.update()),
        estimated_sampling_seconds=(fastest.sampling(), slowest.sampling()) if work.sampling else None,
        suggestions=[] if fits else suggestions(estimate, error=max(1, peak / max(estimated.values()))),
        notes=[*_past_context(work, rows), *kernel_faults, *answer_notes],
        programs={name: _program_memory(program, estimated[name]) for name, program in programs.items()},
        total=_total(rows, fastest, slowest),
    )


def _program_memory(program: Examined, estimated_gib: float) -> ProgramMemory:
    return ProgramMemory(
        peak_hbm_gib=program.peak_gib,
        estimated_hbm_gib=estimated_gib,
        saved_gib=program.saved_gib,
        kernel_vmem_mib=program.kernel_vmem_mib,
    )


def _choose_strategy(estimate: Estimate, request: PlanRequest, rows: Rows | None) -> _ChosenStrategy:
    """Find the fastest strategy in which every program fits or, failing that, the one that needs the least memory."""
    work = estimate.work
    needs = {strategy: max(estimate.peaks(strategy).values()) for strategy in estimate.strategies()}
    if not needs:
        if mesh := work.recipe.compute.mesh:
            mesh.sizes(estimate.hardware.devices)  # It says what is wrong with a mesh of another size.
        raise BadInput(f"no mesh of {estimate.hardware.name} divides this model")
    usable = estimate.hardware.chip.usable_gib
    smallest = min(needs, key=lambda strategy: (needs[strategy], estimate.memory(strategy).total))
    if needs[smallest] >= 2 * usable:  # No compiler will find room for that.
        request = request.model_copy(update={"compile": False, "lower": request.lower and bool(request.hlo)})

    room = (HEADROOM if request.compile else UNCOMPILED_HEADROOM) * usable
    budget = usable if request.compile else room
    for attempt in range(1, MAX_EXAMINED + 1):
        within_budget = (strategy for strategy, need in needs.items() if need <= budget)
        strategy = smallest if attempt == MAX_EXAMINED else next(within_budget, smallest)
        programs = {}
        for name in work.programs:
            programs[name] = examine(estimate, strategy, rows, name, request)
            if programs[name].peak_gib > room and strategy != smallest:
                break
        peak = max(program.peak_gib for program in programs.values())
        if peak <= room or strategy == smallest:
            break
        budget = min(0.99, room / peak) * needs[strategy]  # The arithmetic was out by this much.
    return _ChosenStrategy(strategy, programs)


def _past_context(work: Workload, rows: Rows | None) -> list[str]:
    """Warn if an example may be longer than the model was made for. Packed rows may be longer than their examples."""
    context = work.arch.position_limit or context_of(work.config)
    if context is None or work.example_length <= context:
        return []
    verb = "may be" if rows else "are planned to be"
    return [f"Examples {verb} longer than the model's context of {context} tokens: set data.max_length to that or less"]


def _total(rows: Rows | None, fastest: Durations, slowest: Durations) -> RunTotal:
    work = fastest.work
    recipe = work.recipe
    checkpoint_gb = work.checkpoint_bytes / 1e9
    steps = total_steps(recipe.train, len(rows)) if rows else recipe.train.steps
    if steps is None:
        return RunTotal(steps=None, hours=None, chip_hours=None, checkpoint_gb=checkpoint_gb)
    updates = objective_for(recipe).updates(recipe)
    # A reference that does not score while training goes through the data once, whatever the epochs.
    scored_steps = len(rows) / work.rows if rows and not work.scores_while_training else steps

    def seconds(durations: Durations) -> float:
        return steps * (durations.sampling() + updates * durations.update()) + scored_steps * durations.reference()

    hours = (seconds(fastest) + seconds(slowest)) / 2 / 3600
    return RunTotal(steps=steps, hours=hours, chip_hours=hours * fastest.hardware.chips, checkpoint_gb=checkpoint_gb)


def _write_texts(programs: dict[str, Examined], folder: Path) -> None:
    for name, program in programs.items():
        for suffix, text in ((".hlo", program.hlo), (".mlir", program.mlir)):
            path = folder / f"{name}{suffix}"
            if text:
                path.write_text(text, "utf-8")
            else:
                path.unlink(missing_ok=True)  # It would be an earlier plan's.
        if not (program.hlo or program.mlir):
            emit(LogEvent(level="warning", message=f"The {name} program is not written, as no compiler would take it."))
