"""The plan stage answers with these records, whose fields are `podtune plan`'s JSON keys."""

from pydantic import BaseModel

from tpu_engine.planning.hardware import GpuHost, hardware_named


class PeakMemory(BaseModel):
    """A chip's peak divides into these parts, in GiB."""

    weights: float
    optimizer: float
    gradients_and_activations: float


class ProgramMemory(BaseModel):
    """These are one program's figures on one device. The last two are of the program as it is lowered for a TPU."""

    peak_hbm_gib: float
    estimated_hbm_gib: float  # Arithmetic alone gives this peak.
    saved_gib: float | None  # The layers keep this much for the gradient.
    kernel_vmem_mib: float | None  # The buffers of the largest kernel take this much.


class RunTotal(BaseModel):
    """These figures cover the whole of training. Without the data or `train.steps`, its length is not known."""

    steps: int | None
    hours: float | None  # This takes the middle of the estimated times, with sampling and the reference.
    chip_hours: float | None
    dollars: float | None = None  # It takes `compute.price`.
    checkpoint_gb: float


class Plan(BaseModel):
    tpu: str  # This names the slice, or the host of GPUs.
    fits: bool
    compiled: bool  # If true, the peak is the compiler's figure.
    lowered: bool  # If true, every program was lowered for this hardware.
    peak_hbm_gib: float
    usable_hbm_gib: float
    memory_gib: PeakMemory
    mesh: dict[str, int]
    accumulation: int
    remat: str
    rows: int
    width: int
    estimated_step_seconds: tuple[float, float]  # These are the least and the most.
    estimated_sampling_seconds: tuple[float, float] | None  # A step takes this long to sample its answers, if it does.
    notes: list[str]  # The flow warns of each.
    suggestions: list[str]  # If the run does not fit, each of these changes should make it fit.
    programs: dict[str, ProgramMemory]
    total: RunTotal


def plan_table(plan: Plan) -> list[tuple[str, str]]:
    """Describe a plan in words, as labelled lines."""
    hardware = hardware_named(plan.tpu)
    source = "by arithmetic and the lowered programs" if plan.lowered else "by arithmetic"
    if plan.compiled:
        source = "by the GPU compiler" if isinstance(hardware, GpuHost) else "by the TPU compiler"
    parts = ", ".join(f"{name.replace('_', ' ')} {size:.2f}" for name, size in plan.memory_gib.model_dump().items())
    least, most = plan.estimated_step_seconds
    device = "chip" if hardware.chip.devices_per_chip == 1 else "device"
    lines = [
        (plan.tpu, "fits" if plan.fits else "does not fit"),
        ("Peak HBM", f"{plan.peak_hbm_gib:.2f} of {plan.usable_hbm_gib:g} GiB a {device}, {source}"),
        ("Of which", parts),
        ("Programs", ", ".join(f"{name} {each.peak_hbm_gib:.2f}" for name, each in plan.programs.items())),
        ("Step", f"{plan.rows} rows of {plan.width} tokens, accumulation {plan.accumulation}, remat {plan.remat}"),
        ("Mesh", ", ".join(f"{axis} {size}" for axis, size in plan.mesh.items())),
        ("Estimate", f"{least:.3g} to {most:.3g} s for each update; not measured"),
    ]
    if plan.estimated_sampling_seconds:
        least, most = plan.estimated_sampling_seconds
        lines.append(("Sampling", f"{least:.3g} to {most:.3g} s for each step; not measured"))
    total = plan.total
    if total.steps:
        words = f"{total.steps:,} steps in about {total.hours:.3g} h, {total.chip_hours:.3g} chip-hours"
        lines.append(("Total", words if total.dollars is None else f"{words}, ${total.dollars:,.2f}"))
    lines.append(("Checkpoint", f"{total.checkpoint_gb:.3g} GB"))
    if not plan.fits:
        lines.append(("Would fit", "; or ".join(plan.suggestions) or "no single change"))
    return lines
