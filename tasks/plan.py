"""The plan stage finds out whether a job fits its slice, before the slice is requested."""

import importlib.util
from importlib import metadata

from prefect import get_run_logger

from tasks.checks import preflight
from tasks.checks.pinning import Pinned
from tasks.dispatch import run_here
from tasks.reporting.artifacts import show_markdown
from tasks.reporting.markdown import table
from tasks.reporting.warnings import warn
from tasks.run import Run
from tasks.stage import Outcome, Relay, stage
from tpu_engine.errors import BadInput
from tpu_engine.hardware.specs import TPU_CHIPS
from tpu_engine.methods.registry import method_of
from tpu_engine.models.families import for_images
from tpu_engine.models.spec.config import read_config
from tpu_engine.planning.hardware import GpuHost, hardware_named
from tpu_engine.planning.plans import Plan, plan_table
from tpu_engine.planning.slice_types import SliceType
from tpu_engine.protocol.job import Planned, RunJob
from tpu_engine.protocol.stages.plan import PlanJob, PlanRequest
from tpu_engine.recipe.compute import Mesh
from tpu_engine.storage import store

PLANNED_SECTIONS = ("method", "model", "data", "train", "evaluate", "export")


@stage(retry_delays=(2,))
def plan(
    pinned: Pinned,
    hardware: str,
    train_data: str | None,
    hlo: str | None = None,
    lower: bool = True,
    has_images: bool = False,
) -> Outcome:
    """Plan the run for a slice or a host of GPUs, or for the smallest slice that fits if `hardware` is a generation.

    `hlo` is a folder for the programs' text. `has_images` says that the held-out rows have some.
    """
    recipe = pinned.recipe
    named = None if hardware in TPU_CHIPS else hardware_named(hardware)
    has_compiler = isinstance(named, GpuHost) or bool(importlib.util.find_spec("libtpu"))
    request = plan_request(pinned, named.name if named else hardware, train_data, has_images)
    request = request.model_copy(update={"hlo": hlo, "compile": has_compiler, "lower": lower})
    if not has_compiler:
        message = "The TPU compiler is not installed (the tpu extra), so this plan's memory is an estimate."
        warn(message, get_run_logger())
    section = method_of(recipe).section or "method"
    settings = recipe.model_dump(mode="json", include={*PLANNED_SECTIONS, section}) | {"code": recipe.code}
    versions = [metadata.version(name) for name in ("podtune", "jax")]
    versions.append(store.digest(Plan.model_json_schema()))  # An earlier plan with other keys is made again.
    memo = str(store.cache_dir("plans") / store.digest([request.model_dump(), settings, train_data, versions]))
    cached = store.exists(memo) and not hlo
    if not cached:
        store.write_json(memo, run_here(PlanJob(recipe=recipe, train_data=train_data, plan=request), Relay()))
    found = store.read_json(memo)
    if recipe.compute.price and found["total"]["chip_hours"]:  # A new price needs no new plan.
        found["total"]["dollars"] = found["total"]["chip_hours"] * recipe.compute.price
    for note in found["notes"]:
        warn(f"{note}.", get_run_logger())
    show_markdown(table(["plan", ""], plan_table(Plan.model_validate(found))), key="plan")
    return Outcome(found, cached)


def plan_request(pinned: Pinned, tpu: str, train_data: str | None, has_images: bool = False) -> PlanRequest:
    """Build a plan's request, with the configs of all the models that the recipe's method runs."""
    recipe = pinned.recipe
    has_images |= _stores_images(train_data) if train_data else recipe.expects_images
    config = preflight.with_trained_tower(recipe, read_config(pinned.model.uri("config.json")))
    if has_images:
        config = for_images(config)
    preflight.check_model(recipe, config)
    others = method_of(recipe).other_models(recipe)
    configs = {other.source: read_config(pinned.others[other.source].uri("config.json")) for other in others}
    resident = {other.source for other in others if other.stays_loaded}
    return PlanRequest(
        tpu=tpu,
        config=config,
        resident=[configs[source] for source in sorted(resident)],
        reference=next((configs[other.source] for other in others if not other.stays_loaded), None),
        mesh=recipe.compute.mesh,
    )


def _stores_images(folder: str) -> bool:
    return "images" in store.read_json(store.join(folder, store.MANIFEST))


def fit_to_slice(run: Run, pinned: Pinned) -> None:
    """If the recipe names a slice, refuse a job that cannot fit it, and give the run the settings that were found."""
    recipe = run.recipe
    compute = recipe.compute
    if not (compute.tpu and compute.tpu.type and compute.wanted_platform() == "tpu"):
        return
    jobs: list[RunJob] = [run.train_job, run.export_job, run.evaluate_job]
    if all(job.finished() for job in jobs if job.has_work):
        return
    try:
        SliceType.named(compute.tpu.type)
    except BadInput as error:
        return warn(f"Memory is not checked: {error}.", get_run_logger())
    run.outcomes["plan"] = plan(pinned, compute.tpu.type, run.data.train, has_images=run.train_job.has_images)
    found = Plan.model_validate(run.outcomes["plan"].result)
    if not found.fits:
        problem = "; ".join(
            f"{label}: {text}" for label, text in plan_table(found) if label in ("Peak HBM", "Programs", "Would fit")
        )
        peak = max(program.peak_hbm_gib for program in found.programs.values())
        if found.compiled or peak > 1.5 * found.usable_hbm_gib:
            raise BadInput(f"this job does not fit {found.tpu}. {problem}")
        warn(f"This job may not fit {found.tpu}. {problem}", get_run_logger())
    on_mesh = recipe.model_copy(update={"compute": compute.model_copy(update={"mesh": Mesh(**found.mesh)})})
    planned = Planned(accumulation=found.accumulation, remat=found.remat)
    run.train_job = run.train_job.model_copy(update={"recipe": on_mesh, "planned": planned})
