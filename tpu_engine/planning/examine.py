"""A plan looks at each program as closely as this machine can: by the compiler, by lowering it, or by arithmetic."""

from dataclasses import dataclass, replace

from tpu_engine.data.rows import Rows
from tpu_engine.hardware.sharding import absent_tpu_mesh
from tpu_engine.planning.estimate import GIB, Estimate
from tpu_engine.planning.hardware import GpuHost
from tpu_engine.planning.programs.compiler import compile_program, model_on
from tpu_engine.planning.programs.lowering import inspect
from tpu_engine.planning.programs.run import Programs
from tpu_engine.planning.slice_types import SliceType
from tpu_engine.planning.strategies import Strategy
from tpu_engine.protocol.events import LogEvent, emit
from tpu_engine.protocol.stages.plan import PlanRequest

MIB = 2**20
# The compiler adds temporaries to a kernel's buffers. In a public log they came to this many times our count.
VMEM_OVERHEAD = 1.16


@dataclass(frozen=True)
class Examined:
    """This is what is known of one program on one device."""

    peak_gib: float
    is_compiled: bool = False
    is_lowered: bool = False
    saved_gib: float | None = None  # The lowered program's loops save this much for the gradient.
    kernel_vmem_mib: float | None = None  # The buffers of its largest kernel take this much.
    kernel_fault: str | None = None  # This says why a fused kernel could not be used.
    hlo: str = ""
    mlir: str = ""


def examine(estimate: Estimate, strategy: Strategy, rows: Rows | None, program: str, request: PlanRequest) -> Examined:
    hardware = estimate.hardware
    found = Examined(estimate.peaks(strategy)[program])
    if request.lower and isinstance(hardware, SliceType):
        emit(LogEvent(message=f"Lowering {program} for {hardware.name}: {strategy.in_words()}."))
        found = _lowered(estimate, hardware, strategy, rows, program)
    if not request.compile or found.kernel_fault:
        return found
    emit(LogEvent(message=f"Compiling {program} for {hardware.name}: {strategy.in_words()}."))
    peak_gib, hlo = compile_program(estimate.work, hardware, strategy, rows, program)
    is_offloaded = estimate.work.recipe.model.quantize and program in ("evaluate", "export")
    if is_offloaded and isinstance(hardware, GpuHost):  # An absent GPU has no host, so it would hold those weights too.
        return replace(found, is_lowered=True, hlo=hlo)
    return replace(found, peak_gib=peak_gib, is_compiled=True, is_lowered=True, hlo=hlo)


def _lowered(estimate: Estimate, tpu: SliceType, strategy: Strategy, rows: Rows | None, program: str) -> Examined:
    """Lower a program for a TPU. Whatever its loops save beyond the estimate is added to the estimated peak."""
    work = estimate.work
    peak_gib = estimate.peaks(strategy)[program]
    model = model_on(work, strategy, absent_tpu_mesh(strategy.mesh, tpu.chip))
    traced = [part.traced for part in Programs(work, model, rows).parts(program)]
    try:
        mlir = "\n".join(each.lower(lowering_platforms=("tpu",)).as_text() for each in traced)
    except (ValueError, NotImplementedError) as error:  # Pallas refuses a kernel's blocks or operations with these.
        cause = str(error).partition("\n")[0]
        return Examined(peak_gib, kernel_fault=f"A kernel does not lower, so the hosts will use a plain one: {cause}")

    inspections = [inspect(each) for each in traced]
    # The traced arrays are whole. Their tokens are split evenly, and `tp` is taken to split as the estimate has it.
    saved_values = work.cost.saved_values
    share = saved_values(strategy.remat, strategy.tp) / saved_values(strategy.remat, 1)
    token_shards = tpu.devices / strategy.tp
    saved_gib = max(each.saved_bytes for each in inspections) / token_shards * share / GIB
    peak_gib += max(0, saved_gib - estimate.memory(strategy).saved)

    vmem_mib = max((size for each in inspections for size in each.kernel_bytes.values()), default=0) / MIB
    fault = None
    if VMEM_OVERHEAD * vmem_mib > tpu.chip.scoped_vmem_mib:
        sizes = f"{vmem_mib:.1f} of its {tpu.chip.scoped_vmem_mib} MiB of VMEM"
        fault = f"A kernel's buffers take {sizes}, so the hosts will use smaller blocks or a plain kernel"
    return Examined(
        peak_gib, is_lowered=True, saved_gib=saved_gib, kernel_vmem_mib=vmem_mib, kernel_fault=fault, mlir=mlir
    )
