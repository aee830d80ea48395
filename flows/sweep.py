"""A sweep trains a grid of runs on one set of workers.

Each finds its own finished work, so a sweep that was killed resumes.
"""

import contextlib
import math
from typing import Any

from prefect import get_run_logger

from flows.finetune import check_before_training, finetune, make_and_score
from flows.pipeline import Overrides, pipeline
from tasks.checks.pinning import Pinned
from tasks.checks.ranking import HeldOut, ranking_score
from tasks.checks.run_warnings import warn_of_export
from tasks.dispatch import lending
from tasks.dispatch.leases.lease import Lease
from tasks.dispatch.leases.usage import stored_cost
from tasks.export import install_export
from tasks.gate import pin_champion
from tasks.grid import grid_points, in_words
from tasks.judge import judge
from tasks.pin import pin, read_recipe
from tasks.prepare import prepare
from tasks.release.catalogue import StoredRun
from tasks.release.run_result import RunResult
from tasks.report import report, restate
from tasks.reporting import warnings
from tasks.reporting.labels import label_flow_run
from tasks.reporting.sweep_report import SweepResult, SweepRun, write_report
from tasks.run import Run, begin_run, lease_for
from tpu_engine.errors import BadInput, PodtuneError, Rejected, Stopped
from tpu_engine.evaluation.score_names import is_win_rate
from tpu_engine.methods.registry import method_of, score_sign
from tpu_engine.recipe import Recipe, load_recipe
from tpu_engine.recipe.user_code import short_name
from tpu_engine.storage import champions, runs, store


@pipeline("sweep")
def sweep(recipe: str, overrides: Overrides = None, vary: Overrides = None, by: str | None = None) -> SweepResult:
    """Train every combination of some settings, and rank them. Only the best faces the gate and is published.

    Args:
        recipe: A bundled recipe's name, or the path or gs:// URI of a YAML file.
        overrides: Recipe keys to change in every run.
        vary: The values of each key, such as {"train.learning_rate": [1e-5, 1e-4]}.
        by: The held-out score to rank by. Left out, it is evaluate.best_by or the method's main score, or its
            accuracy if a varied key changes what the main score measures.
    """
    overrides = overrides or {}
    settings = read_recipe(recipe, overrides)
    points = grid_points(recipe, overrides, vary or {})
    score = _check_points([load_recipe(recipe, overrides | point) for point in points], by)
    identity = store.digest([settings.model_dump(mode="json", exclude={"compute"}), points])
    folder = store.join(settings.store, "sweeps", settings.name, identity)
    with contextlib.ExitStack() as hosts:
        lender = hosts.enter_context(lending(settings, folder))
        ranked = []
        for number, point in enumerate(points, 1):
            get_run_logger().info(f"Run {number} of {len(points)}: {in_words(point)}")
            ranked.append(_try_point(recipe, overrides, point, score, lender))
        if settings.evaluate.is_judged:
            hosts.close()
        if is_win_rate(settings, score):
            trained = [run for run in ranked if run["run_dir"]]
            ranked = [run for run in ranked if not run["run_dir"]]
            ranked += [_try_point(recipe, overrides, run["overrides"], score, lender, judged=True) for run in trained]
        ranked.sort(key=lambda run: math.inf if run["score"] is None else -score_sign(settings, score) * run["score"])
        if ranked[0]["score"] is None:
            raise PodtuneError(f"every run of the sweep failed. The first: {ranked[0]['error']}")
        get_run_logger().info(f"The best run has {in_words(ranked[0]['overrides'])}.")
        rejection = None
        try:
            winner = finetune(recipe, overrides | ranked[0]["overrides"])
        except Rejected as error:
            rejection = error
            winner = error.result
    _mark_outranked(ranked)
    result: SweepResult = {**_result(ranked, score, winner, folder), **stored_cost(folder, settings.compute.price)}
    write_report(settings.name, result)
    store.write_json(store.join(folder, "result.json"), result)
    if rejection:
        rejection.result = result
        raise rejection
    return result


@pipeline("sweep-run")
def sweep_run(recipe: str, overrides: Overrides = None, label: str = "", judged: bool = False) -> RunResult:
    """Train, export and score one run of a sweep. With `judged`, its judge compares its answers too."""
    settings = read_recipe(recipe, overrides)
    label_flow_run(f"{settings.name}: {label}", [f"recipe:{settings.name}", f"method:{short_name(settings.method)}"])
    pinned = pin(settings, "convert", "prepare", "train", "publish")
    with begin_run(pinned, _check_point) as run:
        with lease_for(run, run.train_job, run.export_job, run.evaluate_job) as workers:
            make_and_score(run, workers)
        if judged:
            run.outcomes["judge"] = judge(run)
        warn_of_export(run)
        stored = StoredRun(run.directory)
        is_gated = bool(settings.gate or settings.publish)
        if is_gated and stored.was_promoted:  # Its result and its report say what the gate found.
            return run.result()
        install_export(run, has_passed=not is_gated)
        # Until the ranks are known, the name goes on standing for the run that it stood for.
        return report(run, "completed" if stored.summary()["status"] == "completed" else "unranked")


def _check_point(run: Run, pinned: Pinned) -> None:
    if not run.data.eval:
        raise BadInput("data.eval: a sweep ranks its runs on held-out rows, and there are none")
    check_before_training(run, pinned)


def _check_points(points: list[Recipe], by: str | None) -> str:
    """Refuse runs that cannot be compared with each other or with the champion, and return the score to rank by."""
    score = ranking_score(points, by)
    settings = points[0]
    is_compared = settings.gate and settings.gate.champion != {}
    champion = champions.champion_of(store.join(settings.store, "runs", settings.name)) if is_compared else None
    distinct = {_data_settings(point): point for point in points}
    if len(distinct) == 1 and not champion:
        return score
    held_out = []
    for point in distinct.values():
        try:
            pinned = pin(point, "prepare")
            data = prepare(pinned)
        except BadInput:  # That run fails in its turn, and comes last.
            continue
        if champion:
            pin_champion(pinned, data, champion, StoredRun(champion).recipe().data.chat)
        if data.eval:
            held_out.append(HeldOut.of(pinned.recipe, data))
    return ranking_score(points, by, held_out)


def _data_settings(recipe: Recipe) -> str:
    """Return a digest of the settings that can change the held-out rows, their tokens or their order."""
    settings = recipe.model_dump(mode="json", include={"seed", "data"})
    model = recipe.model.model_dump(mode="json", exclude={"lora"})
    return store.digest([settings, model, recipe.train.start_from, method_of(recipe).example_type.name])


def _try_point(
    recipe: str, overrides: dict[str, Any], point: dict[str, Any], score: str, lender: Lease, judged: bool = False
) -> SweepRun:
    try:
        result = sweep_run(recipe, overrides | point, in_words(point), judged)
    except Exception as error:
        if isinstance(error, Stopped) or lender.has_failed_to_launch:  # The next run would fare no better.
            raise
        warnings.warn(f"The run with {in_words(point)} failed: {error}", get_run_logger())
        return SweepRun(overrides=point, run_dir=None, score=None, error=str(error))
    value = result["eval"]["tuned"].get(score)
    if value is None or not math.isfinite(value):
        return SweepRun(overrides=point, run_dir=result["run_dir"], score=None, error=f"it has no {score}")
    get_run_logger().info(f"The run with {in_words(point)} has {score} {value:.4g}.")
    return SweepRun(overrides=point, run_dir=result["run_dir"], score=value)


def _mark_outranked(ranked: list[SweepRun]) -> None:
    """Mark the runs that lost as outranked.

    Points whose settings give the same weights share a run, so one that came later may be the winner's.
    """
    for folder in {run["run_dir"] for run in ranked} - {ranked[0]["run_dir"]}:
        if folder and not StoredRun(folder).was_promoted:
            restate(StoredRun(folder), "outranked")


def _result(ranked: list[SweepRun], score: str, winner: RunResult, folder: str) -> SweepResult:
    best = ranked[0]
    return SweepResult(
        status=winner["status"],
        ended=runs.now(),
        summary=f"The best of {len(ranked)} has {in_words(best['overrides'])}. {winner.get('summary', '')}".strip(),
        ranked_by=score,
        runs=ranked,
        best=best,
        result=winner,
        model_dir=winner["model_dir"],
        report=store.join(folder, "report.html"),
        warnings=warnings.collected(),
    )
