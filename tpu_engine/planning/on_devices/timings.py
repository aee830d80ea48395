"""The bench stage answers with these records, whose fields are the keys under `bench` in `podtune bench`'s JSON."""

import json
from typing import Any

from pydantic import BaseModel


class KernelCheck(BaseModel):
    name: str
    # This is the largest error of a result or a gradient, as a share of the largest value. It is None for NaN.
    error: float | None
    agrees: bool
    failure: str | None = None  # If the kernel did not compile or run, this says why, and `error` is None.


class Timing(BaseModel):
    """This times one strategy's step.

    The measured fields are None if the step ran out of memory. Memory is in GiB for one device.
    """

    mesh: dict[str, int]
    accumulation: int
    remat: str
    planned_gib: float  # Arithmetic gives this figure.
    compiled_gib: float | None = None
    measured_gib: float | None = None  # It is None on a CPU too, which does not report it.
    # This is the error of `planned_gib`, as a share of the measured or else the compiled figure.
    plan_error: float | None = None
    seconds: float | None = None
    tokens_per_second_a_chip: float | None = None
    mfu: float | None = None  # It is None too for a chip whose peak is not known.


class BenchResult(BaseModel):
    device_kind: str
    devices: int
    hosts: int
    versions: dict[str, str]
    method: str
    model_type: str
    weights: int
    trained_weights: int
    dtype: str
    rows: int
    width: int
    kernel: KernelCheck
    experts_kernel: KernelCheck | None = None  # It is None unless the model has experts, and they use a fused kernel.
    timings: list[Timing]  # The fastest comes first.
    keep: dict[str, Any]  # These sections of the recipe hold the keys of the fastest strategy.


def bench_report(result: BenchResult) -> str:
    """Write a bench as Markdown, for a terminal or a bug report. It names no path, model or data of the user's."""
    checks = {"plain attention": result.kernel, "the experts' plain product": result.experts_kernel}
    lines = [
        f"- {result.devices} x {result.device_kind}, hosts: {result.hosts}",
        "- " + ", ".join(f"{name} {version}" for name, version in result.versions.items()),
        f"- {result.method} of {result.model_type} in {result.dtype}: {result.trained_weights:,} weights train, "
        f"of a model of {result.weights:,}; {result.rows} rows of {result.width} tokens a step",
        *(check_line(check, formula) for formula, check in checks.items() if check),
        "",
        "| Mesh | Accumulation | Remat | s a step | Tokens/s a chip | MFU "
        "| GiB planned, compiled, measured | Plan's error |",
        "|---|---|---|---|---|---|---|---|",
        *map(_row, result.timings),
        "",
    ]
    if not any(timing.seconds for timing in result.timings):
        return "\n".join([*lines, "None of these fits. `podtune plan` says what would."])
    keep = [f"{section}: {json.dumps(keys)}".replace('"', "") for section, keys in result.keep.items()]
    return "\n".join([*lines, "Add these keys to the recipe's sections:", "", "```yaml", *keep, "```"])


def check_line(check: KernelCheck, formula: str) -> str:
    """Write a kernel's check against the named formula as an item of a Markdown list."""
    if check.failure:
        return f"- The {check.name} kernel DOES NOT COMPILE OR RUN: {check.failure.splitlines()[0]}"
    verdict = "agrees with" if check.agrees else "DOES NOT AGREE with"
    return f"- The {check.name} kernel {verdict} {formula}: error {_figure(check.error, '.1e')}"


def _row(timing: Timing) -> str:
    memory = (timing.planned_gib, timing.compiled_gib, timing.measured_gib)
    cells = [
        ", ".join(f"{axis} {size}" for axis, size in timing.mesh.items() if size > 1) or "one device",
        str(timing.accumulation),
        timing.remat,
        f"{timing.seconds:.3g}" if timing.seconds else "out of memory",
        _figure(timing.tokens_per_second_a_chip, ",.0f"),
        _figure(timing.mfu, ".1%"),
        ", ".join(_figure(size, ".3g") for size in memory),
        _figure(timing.plan_error, "+.0%"),
    ]
    return f"| {' | '.join(cells)} |"


def _figure(value: float | None, format_spec: str) -> str:
    return "n/a" if value is None else format(value, format_spec)
