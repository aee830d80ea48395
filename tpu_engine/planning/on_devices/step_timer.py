"""The bench stage times the training step under the likeliest strategies, on the devices that are here."""

import time
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from typing import Any

import jax
import numpy as np

from tpu_engine.data.rows import Rows
from tpu_engine.errors import BadInput
from tpu_engine.hardware.sharding import any_process, device_memory
from tpu_engine.hardware.specs import TpuChip, chip_named
from tpu_engine.methods.batches import load_batch, pass_shape
from tpu_engine.models.kernels.grouped import GroupedKernel
from tpu_engine.planning.estimate import GIB, HEADROOM, Estimate
from tpu_engine.planning.hardware import GpuHost, Hardware
from tpu_engine.planning.on_devices.kernel_check import check_attention, check_experts
from tpu_engine.planning.on_devices.synthetic_inputs import SyntheticRows, random_like
from tpu_engine.planning.on_devices.timings import BenchResult, Timing
from tpu_engine.planning.programs.compiler import model_for
from tpu_engine.planning.programs.run import Programs
from tpu_engine.planning.search import describe
from tpu_engine.planning.slice_types import SliceType
from tpu_engine.planning.strategies import Strategy
from tpu_engine.protocol.events import LogEvent, emit
from tpu_engine.protocol.stages.plan import BenchJob
from tpu_engine.recipe import Recipe
from tpu_engine.training import throughput
from tpu_engine.training.row_order import step_rows
from tpu_engine.training.step import first_state, train_step
from tpu_engine.weights.sharded_model import bytes_per_device

MAX_TIMED = 3
TIMED_STEPS = 5


def time_settings(job: BenchJob, devices: Sequence[Any]) -> BenchResult:
    rows = Rows(job.train_data)
    work = describe(job.recipe, job.plan, rows)
    hardware = _hardware_of(devices)
    strategies = Estimate(work, hardware).strategies()
    if not strategies:
        if job.recipe.compute.mesh:
            job.recipe.compute.mesh.sizes(len(devices))  # It says what is wrong with a mesh of another size.
        raise BadInput(f"no mesh of {len(devices)} devices divides this model; set compute.mesh")
    setup = model_for(work, strategies[0], devices).for_rows(rows).setup
    emit(LogEvent(message=f"Checking the {setup.attention} kernel against plain attention."))
    kernel = check_attention(setup, work.width)
    experts_kernel = check_experts(setup, work.width)
    grouped = "tiled" if experts_kernel and not experts_kernel.agrees else setup.grouped  # A run falls back likewise.
    corrections = {} if kernel.agrees else {"attention": "blockwise"}
    work = replace(work, recipe=_with_model_keys(work.recipe, {"dtype": setup.dtype, **corrections}))

    estimate = Estimate(work, hardware)
    likeliest = _likeliest(estimate, device_memory(setup.mesh) / GIB)
    timings = [_timing(estimate, strategy, grouped, rows, devices) for strategy in likeliest]
    timings.sort(key=lambda timing: timing.seconds or np.inf)
    best = timings[0]
    keep: dict[str, Any] = {"model": corrections} if corrections else {}
    if best.seconds:
        keep |= {"compute": {"mesh": best.mesh}, "train": {"accumulation": best.accumulation, "remat": best.remat}}
    return BenchResult(
        device_kind=devices[0].device_kind,
        devices=len(devices),
        hosts=jax.process_count(),
        versions=_versions(),
        method=job.recipe.method,
        model_type=work.config["model_type"],
        weights=work.cost.weights,
        trained_weights=work.trained,
        dtype=setup.dtype,
        rows=work.rows,
        width=work.width,
        kernel=kernel,
        experts_kernel=experts_kernel,
        timings=timings,
        keep=keep,
    )


def _hardware_of(devices: Sequence[Any]) -> Hardware:
    """Return the hardware for which strategies are ranked. Any GPU counts as an H100, and a CPU as a v5e chip."""
    if devices[0].platform == "gpu":
        return GpuHost(len(devices))
    chip = chip_named(devices[0].device_kind)
    if isinstance(chip, TpuChip):
        return SliceType(chip.generation, len(devices) // chip.devices_per_chip)
    return SliceType("v5e", len(devices))


def _with_model_keys(recipe: Recipe, keys: dict[str, str]) -> Recipe:
    return recipe.model_copy(update={"model": recipe.model.model_copy(update=keys)})


def _versions() -> dict[str, str]:
    installed = {each.name: each.version for each in metadata.distributions()}
    return {name: installed[name] for name in ("podtune", "jax", "libtpu") if name in installed}


def _likeliest(estimate: Estimate, usable_gib: float) -> list[Strategy]:
    """List the strategies that arithmetic finds fastest, of which no two differ only in their accumulation.

    The leanest comes first, since a device remembers only its highest peak.
    """
    needs = {strategy: max(estimate.peaks(strategy).values()) for strategy in estimate.strategies()}
    fitting = [strategy for strategy, need in needs.items() if need <= HEADROOM * usable_gib]
    distinct: dict[Strategy, Strategy] = {}
    smallest = min(needs, key=lambda strategy: needs[strategy])
    for strategy in fitting or [smallest]:
        distinct.setdefault(replace(strategy, accumulation=1), strategy)
    return sorted(list(distinct.values())[:MAX_TIMED], key=lambda strategy: estimate.memory(strategy).total)


def _timing(
    estimate: Estimate, strategy: Strategy, grouped: GroupedKernel, rows: Rows, devices: Sequence[Any]
) -> Timing:
    emit(LogEvent(message=f"Timing {strategy.in_words()}."))
    work = estimate.work
    planned = estimate.memory(strategy).total
    timing = Timing(mesh=strategy.mesh, accumulation=strategy.accumulation, remat=strategy.remat, planned_gib=planned)
    model = model_for(work, strategy, devices).for_rows(rows)
    model = replace(model, setup=replace(model.setup, grouped=grouped))
    try:
        return _measured(timing, Programs(work, model), rows, estimate.hardware.chips)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return timing


def _measured(timing: Timing, programs: Programs, rows: Rows, chips: int) -> Timing:
    """Run one step to warm up, and then time several that are queued together, as in training."""
    model = programs.model
    train = model.recipe.train
    earlier_peak = _peak_gib()
    state = first_state(model, programs.objective, random_like(model.trained()))
    frozen = random_like(model.frozen())
    others = random_like(programs.in_batch)
    shape = (train.passes, *pass_shape(len(rows), programs.work.width, train, model.setup))
    indices = step_rows(1, len(rows), train.rows, model.recipe.seed)
    batch = load_batch(SyntheticRows(model.recipe, rows), indices, shape, model.setup) | others
    arguments = (frozen, batch, np.float32(0), np.int32(0), np.int32(1))
    step = train_step(model, programs.objective).lower(state, *arguments).compile()

    state, metrics = jax.block_until_ready(step(state, *arguments))
    any_process(False)
    began = time.perf_counter()
    for _ in range(TIMED_STEPS):
        state, metrics = step(state, *arguments)
    counts = {name: float(value) for name, value in jax.device_get(metrics).items()}
    seconds = (time.perf_counter() - began) / TIMED_STEPS

    flops = throughput.step_flops(model, counts["tokens"], counts["supervised_tokens"], counts["attended"])
    # A run holds these models too, though the step does not use them.
    idle = (programs.resident - bytes_per_device(others)) / GIB
    compiled = step.memory_analysis().peak_memory_in_bytes / GIB + idle
    measured = _peak_gib() + idle if _peak_gib() > earlier_peak else None
    found = {
        "compiled_gib": compiled,
        "measured_gib": measured,
        "plan_error": timing.planned_gib / (measured or compiled) - 1,
        "seconds": seconds,
        "tokens_per_second_a_chip": counts["tokens"] / seconds / chips,
        "mfu": throughput.speed(model, counts["tokens"], flops, seconds)["mfu"],
    }
    return timing.model_copy(update=found)


def _peak_gib() -> float:
    """Return a device's peak so far, with what a TPU reserves for a program. A CPU reports 0."""
    stats = jax.local_devices()[0].memory_stats() or {}
    return (stats.get("peak_bytes_in_use", 0) + stats.get("peak_bytes_reserved", 0)) / GIB
