"""The whole pipeline."""

from typing import Any

from flows.pipeline import Overrides, pipeline
from tasks.dispatch import lease
from tasks.evaluate import evaluate
from tasks.export import export
from tasks.gate import face_champion, gate
from tasks.pin import pin
from tasks.plan import fit_to_slice
from tasks.publish import publish
from tasks.report import report
from tasks.run import Run, open_run
from tasks.train import train
from tpu_engine.errors import Rejected
from tpu_engine.recipe import load_recipe


@pipeline("finetune")
def finetune(recipe: str, overrides: Overrides = None) -> dict[str, Any]:
    """Fine-tune, evaluate, export and publish a model. Stages that are done are not done again.

    Args:
        recipe: A bundled recipe's name, or the path or gs:// URI of a YAML file.
        overrides: Recipe keys to change, such as {"train.steps": 100}.
    """
    pinned = pin(load_recipe(recipe, overrides), "convert", "prepare", "train", "publish")
    run = open_run(pinned)
    fit_to_slice(run, pinned)
    face_champion(run)
    with lease(run.recipe, run.directory) as workers:
        run.outcomes["train"] = train(run, workers)
        if run.job("evaluate").has_work:
            run.outcomes["evaluate"] = evaluate(run, workers)
        run.outcomes["export"] = export(run, workers)
    return conclude(run)


def conclude(run: Run) -> dict[str, Any]:
    """Gate, promote and report, with the workers already released."""
    if run.recipe.gate:
        run.outcomes["gate"] = gate(run)
        if reason := run.outcomes["gate"].result["reason"]:
            rejection = Rejected(f"Rejected by the gate: {reason}.")
            rejection.result = report(run, "rejected")
            raise rejection
    if run.recipe.gate or run.recipe.publish:
        run.save_result("unpublished")
        if published := publish(run):
            run.outcomes["publish"] = published
    return report(run)
