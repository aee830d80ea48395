"""The `finetune` flow runs every stage, from a recipe to a published model."""

from flows.pipeline import Overrides, pipeline
from tasks.checks.judge_access import check_judge
from tasks.checks.pinning import Pinned
from tasks.checks.run_warnings import warn_of_export, warn_of_regression
from tasks.checks.store_access import check_room
from tasks.dispatch import Workers
from tasks.evaluate import evaluate
from tasks.export import export, install_export
from tasks.gate import compare_with_champion, gate, verdict_on
from tasks.judge import judge
from tasks.pin import pin, read_recipe
from tasks.plan import fit_to_slice
from tasks.prepare import check_training
from tasks.publish import publish, upload_from_hosts
from tasks.release.run_result import RunResult
from tasks.report import report
from tasks.run import Run, begin_run, lease_for
from tasks.train import train
from tpu_engine.errors import Rejected


@pipeline("finetune")
def finetune(recipe: str, overrides: Overrides = None) -> RunResult:
    """Fine-tune, export, evaluate and publish a model. Stages that are done are not done again.

    Args:
        recipe: A bundled recipe's name, or the path or gs:// URI of a YAML file.
        overrides: Recipe keys to change, such as {"train.steps": 100}.
    """
    pinned = pin(read_recipe(recipe, overrides), "convert", "prepare", "train", "publish")
    with begin_run(pinned, _check_whole_run) as run:
        with lease_for(run, run.train_job, run.export_job, run.evaluate_job) as workers:
            make_and_score(run, workers)
            if not run.is_judged:
                assess(run)
                upload_from_hosts(run, workers)
        if run.is_judged:  # No host waits for the judge. They are asked for again only if they have weights to upload.
            run.outcomes["judge"] = judge(run)
            assess(run)
            with lease_for(run) as workers:
                upload_from_hosts(run, workers)
        return conclude(run)


def _check_whole_run(run: Run, pinned: Pinned) -> None:
    compare_with_champion(run, pinned)
    check_before_training(run, pinned)


def check_before_training(run: Run, pinned: Pinned) -> None:
    """Refuse what would fail on the hosts or after them, and give the run the settings that its plan finds."""
    if run.recipe.evaluate.judge and not run.evaluate_job.finished():
        check_judge(run.recipe, run.directory)
    check_training(run.train_job, pinned.model)
    check_room(run.train_job, pinned)
    fit_to_slice(run, pinned)


def make_and_score(run: Run, workers: Workers) -> None:
    run.outcomes["train"] = train(run, workers)
    run.outcomes["export"] = export(run, workers)
    if run.evaluate_job.has_work:
        run.outcomes["evaluate"] = evaluate(run, workers)


def assess(run: Run) -> None:
    """Warn of what went badly, and apply the gate. A run that publishes may be rejected without one."""
    warn_of_export(run)
    warn_of_regression(run)
    if run.recipe.gate or (run.recipe.publish and not verdict_on(run)["passed"]):
        run.outcomes["gate"] = gate(run)


def conclude(run: Run) -> RunResult:
    """Promote and report an assessed run, with the workers already released."""
    install_export(run, has_passed=not run.objection)
    if run.objection:
        rejection = Rejected(f"Rejected by the gate: {run.objection}.")
        rejection.result = report(run, "rejected")
        raise rejection
    if run.recipe.gate or run.recipe.publish:
        run.save_result("unpublished")
        if published := publish(run):
            run.outcomes["publish"] = published
    return report(run)
