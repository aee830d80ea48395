"""What the plan stage answers. The fields are `podtune plan`'s JSON keys."""

from pydantic import BaseModel


class PeakMemory(BaseModel):
    """Where a chip's peak goes, in GiB."""

    weights: float
    optimizer: float
    gradients_and_activations: float


class Plan(BaseModel):
    tpu: str
    fits: bool
    compiled: bool  # Whether the peak is the compiler's figure.
    peak_hbm_gib: float
    usable_hbm_gib: float
    memory_gib: PeakMemory
    mesh: dict[str, int]
    accumulation: int
    remat: str
    rows: int
    width: int
    estimated_step_seconds: tuple[float, float]  # The least and the most.
    suggestions: list[str]  # If it does not fit: single changes that should.


def plan_table(plan: Plan) -> list[tuple[str, str]]:
    """A plan in words, as labelled lines."""
    source = "by the TPU compiler" if plan.compiled else "by arithmetic"
    parts = ", ".join(f"{name.replace('_', ' ')} {size:.2f}" for name, size in plan.memory_gib.model_dump().items())
    least, most = plan.estimated_step_seconds
    lines = [
        (plan.tpu, "fits" if plan.fits else "does not fit"),
        ("Peak HBM", f"{plan.peak_hbm_gib:.2f} of {plan.usable_hbm_gib:g} GiB a chip, {source}"),
        ("Of which", parts),
        ("Step", f"{plan.rows} rows of {plan.width} tokens, accumulation {plan.accumulation}, remat {plan.remat}"),
        ("Mesh", ", ".join(f"{axis} {size}" for axis, size in plan.mesh.items())),
        ("Estimate", f"{least:.3g} to {most:.3g} s for each update; not measured"),
    ]
    if not plan.fits:
        lines.append(("Would fit", "; or ".join(plan.suggestions) or "no single change"))
    return lines
