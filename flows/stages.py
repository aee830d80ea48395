"""Each stage is also a flow of its own. These take what `finetune` takes, and share its store and caches."""

import os
from typing import Any

from prefect import get_run_logger

from flows.finetune import assess, check_before_training, conclude
from flows.pipeline import Overrides, pipeline
from tasks.bench import bench
from tasks.checks.run_warnings import warn_of_export
from tasks.checks.store_access import check_room
from tasks.convert import convert
from tasks.dispatch import check_target
from tasks.evaluate import evaluate
from tasks.export import export, install_export
from tasks.gate import compare_with_champion
from tasks.generate import generate_alone
from tasks.judge import judge
from tasks.pin import pin, read_recipe
from tasks.plan import fit_to_slice, plan
from tasks.prepare import prepare
from tasks.release.run_result import RunResult
from tasks.report import report
from tasks.reporting.warnings import warn
from tasks.run import Run, begin_run, lease_for, open_run
from tasks.stage import state
from tasks.train import train
from tpu_engine.errors import BadInput
from tpu_engine.hardware import gpu_compiler
from tpu_engine.hardware.specs import TPU_CHIPS
from tpu_engine.planning.hardware import GpuHost
from tpu_engine.planning.slice_types import SliceType
from tpu_engine.recipe import Recipe
from tpu_engine.storage import store
from tpu_engine.storage.kept_checkpoints import KeptCheckpoint, hold_checkpoint, release_checkpoint, step_folder


@pipeline("convert")
def convert_flow(recipe: str, overrides: Overrides = None) -> RunResult:
    """Convert the recipe's model to Orbax."""
    outcome = convert(pin(read_recipe(recipe, overrides), "convert"))
    return {"status": "completed", "stages": {"convert": state(outcome.cached)}, "convert": outcome.result}


@pipeline("prepare")
def prepare_flow(recipe: str, overrides: Overrides = None) -> RunResult:
    """Tokenise, pack and audit the recipe's data. Only a source with `generate` loads weights."""
    pinned = pin(read_recipe(recipe, overrides), "prepare")
    result = RunResult(status="completed", stages={})
    if pinned.made:
        pinned, generated = generate_alone(pinned)
        result.update(generated)
    data = prepare(pinned)
    return result | {"stages": result["stages"] | {"prepare": state(data.cached)}, "data": data.audit}


@pipeline("plan")
def plan_flow(
    recipe: str,
    overrides: Overrides = None,
    tpu: str | None = None,
    full_rows: bool = False,
    hlo: str | None = None,
    gpu: str | None = None,
) -> dict[str, Any]:
    """Compile the run's programs for a slice, by default the recipe's own, or for GPUs, and say whether they fit.

    With neither, `slices` has the plan for the smallest slice of each generation that fits.
    """
    settings = read_recipe(recipe, overrides)
    hardware = _hardware(settings, tpu, gpu)
    if hlo:
        hlo = _hlo_folder(hlo, hardware)
    pinned = pin(settings)
    rows = None
    if settings.data.train and not full_rows:
        try:
            with_data = pin(settings, "prepare")
            if with_data.has_drafts:
                raise BadInput("its answers are still to be generated")
            rows = prepare(with_data).train
        except BadInput as error:
            warn(f"The data is not at hand, so rows are taken to be full: {error}", get_run_logger())
    if hardware:
        outcome = plan(pinned, hardware, rows, hlo)
        return {"status": "completed", "stages": {"plan": state(outcome.cached)}, **outcome.result}
    outcomes = [plan(pinned, generation, rows, lower=False) for generation in TPU_CHIPS]
    stages = {"plan": state(all(outcome.cached for outcome in outcomes))}
    return {"status": "completed", "stages": stages, "slices": [outcome.result for outcome in outcomes]}


def _hardware(recipe: Recipe, tpu: str | None, gpu: str | None) -> str | None:
    """Name what to plan for, and refuse a name that cannot be planned for before the data is prepared."""
    if gpu and tpu:
        raise BadInput("give the `tpu` parameter or the `gpu` parameter, not both")
    if gpu:
        host = GpuHost.named(gpu)
        if not gpu_compiler.is_installed():
            raise BadInput(
                "planning for a GPU needs its compiler: install podtune with its gpu-compiler extra, on Linux"
            )
        return host.name
    tpu = tpu or (recipe.compute.tpu.type if recipe.compute.tpu else None)
    return SliceType.named(tpu).name if tpu and tpu not in TPU_CHIPS else tpu


def _hlo_folder(path: str, hardware: str | None) -> str:
    if not hardware:
        raise BadInput("the `hlo` parameter needs the `tpu` parameter, such as v5e-16, or the `gpu` parameter")
    if not store.is_local(path):
        raise BadInput(f"the `hlo` parameter takes a folder on this machine, not {path}")
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise BadInput(f"cannot make the folder {path} of the `hlo` parameter: {error.strerror}") from None
    return os.path.abspath(path)


@pipeline("bench")
def bench_flow(recipe: str, overrides: Overrides = None) -> dict[str, Any]:
    """Check the kernels on the recipe's workers, and time its step there under the likeliest settings."""
    settings = read_recipe(recipe, overrides)
    if not settings.data.train:
        raise BadInput("data.train: name at least one source, since the rows decide a step's work")
    check_target(settings)
    pinned = pin(settings, "prepare")
    data = prepare(pinned)
    assert data.train
    result = bench(pinned, data.train)
    if not result.kernel.agrees:
        warn(f"The {result.kernel.name} kernel does not give plain attention's result here.", get_run_logger())
    if result.experts_kernel and not result.experts_kernel.agrees:
        warn(f"The {result.experts_kernel.name} kernel does not give the plain product here.", get_run_logger())
    stages = {"prepare": state(data.cached), "bench": state(False)}
    return {"status": "completed", "stages": stages, "bench": result.model_dump(mode="json")}


@pipeline("train")
def train_flow(recipe: str, overrides: Overrides = None) -> RunResult:
    """Train to the last checkpoint, without evaluating or exporting."""
    pinned = pin(read_recipe(recipe, overrides), "convert", "prepare", "train")
    with begin_run(pinned, check_before_training) as run:
        with lease_for(run, run.train_job) as workers:
            run.outcomes["train"] = train(run, workers)
        return run.result()


@pipeline("evaluate")
def evaluate_flow(recipe: str, overrides: Overrides = None) -> RunResult:
    """Evaluate `model.source` on the recipe's evaluation data."""
    pinned = pin(read_recipe(recipe, overrides), "convert", "prepare", "evaluate")
    if pinned.has_drafts and pinned.recipe.data.eval is None:  # The held-out rows are among those to be made.
        pinned, _ = generate_alone(pinned)
    with open_run(pinned, takes_drafts=True) as opened:
        run = opened.in_folder("")
        if not run.evaluate_job.has_work:
            raise BadInput("data.eval: there are no rows to evaluate on")
        check_room(run.evaluate_job, pinned)
        with lease_for(run, run.evaluate_job) as workers:
            run.outcomes["evaluate"] = evaluate(run, workers)
        return {**run.result(), **workers.cost()}


@pipeline("export")
def export_flow(recipe: str, overrides: Overrides = None, step: int | None = None) -> RunResult:
    """Export and verify the model that this recipe trained or, with `step`, any checkpoint that its run has kept."""
    with open_run(pin(read_recipe(recipe, overrides), "convert", "prepare")) as run:
        if step is not None:
            return _export_step(run, KeptCheckpoint(run.directory, step))
        run.recall(run.train_job)
        run.describe()
        with lease_for(run, run.export_job) as workers:
            run.outcomes["export"] = export(run, workers)
        run.recall(run.evaluate_job, required=False)
        warn_of_export(run)
        install_export(run, has_passed=not (run.recipe.gate or run.recipe.publish))
        return report(run, "ungated" if run.recipe.gate else "completed")


def _export_step(whole_run: Run, checkpoint: KeptCheckpoint) -> RunResult:
    """Export a kept checkpoint.

    This changes none of the run's files and takes workers of its own, so the run may still be training.
    """
    run = whole_run.in_folder(step_folder(checkpoint))
    if run.export_job.finished() is None:
        hold_checkpoint(checkpoint)
    with lease_for(run, run.export_job) as workers:
        run.outcomes["export"] = export(run, workers)
    warn_of_export(run)
    install_export(run, has_passed=True)
    release_checkpoint(checkpoint)
    return run.result() | {"run_dir": whole_run.directory, "report": None}


@pipeline("publish")
def publish_flow(recipe: str, overrides: Overrides = None) -> RunResult:
    """Publish the model that this recipe exported, after scoring it if that has not been done."""
    settings = read_recipe(recipe, overrides)
    if not settings.publish:
        raise BadInput("publish.repo: name the Hub repository to publish to")
    pinned = pin(settings, "convert", "prepare", "publish")
    with open_run(pinned) as run:
        run.recall(run.train_job)
        run.recall(run.export_job)
        compare_with_champion(run, pinned)
        run.recall(run.evaluate_job, required=False)
        if run.evaluate_job.has_work and "evaluate" not in run.outcomes:
            pin(settings, "convert", "evaluate")  # These checks come before hosts are leased.
            fit_to_slice(run, pinned)
            with lease_for(run, run.evaluate_job) as workers:
                run.outcomes["evaluate"] = evaluate(run, workers)
        if run.is_judged:
            run.outcomes["judge"] = judge(run)
        run.describe()  # A rollback publishes to where the run's recipe.yaml says.
        assess(run)
        return conclude(run)
