"""The `retrain` flow is one tick of scheduled retraining."""

from dataclasses import replace
from typing import Literal

from flows.endings import SKIPPED
from flows.finetune import finetune
from flows.pipeline import Overrides, pipeline, starting_from
from tasks.dispatch.leases.locks import lock_folder
from tasks.pin import pin, read_recipe
from tasks.prepare import prepare
from tasks.release.run_result import RunResult
from tasks.synthetic.generation import generations_of
from tpu_engine.errors import Rejected
from tpu_engine.protocol.stages.evaluate import EvaluateJob
from tpu_engine.protocol.stages.export import ExportJob
from tpu_engine.recipe import Recipe, load_recipe
from tpu_engine.storage import champions, records, store


@pipeline("retrain")
def retrain(recipe: str, overrides: Overrides = None, start: Literal["base", "champion"] = "base") -> RunResult:
    """Train, gate and publish if the data or the recipe has changed since the last tick.

    Args:
        recipe: A bundled recipe's name, or the path or gs:// URI of a YAML file. Without a gate it gets the default.
        overrides: Recipe keys to change, such as {"train.steps": 100}.
        start: Train from the recipe's model, or from the champion once there is one.
    """
    overrides = {**(overrides or {})}
    if not load_recipe(recipe, overrides).gate:
        overrides["gate"] = {}
    settings = read_recipe(recipe, overrides)
    home = store.join(settings.store, "runs", settings.name)
    try:
        lock = lock_folder(store.join(home, "retrain"), None)
    except BlockingIOError:
        return _skipped("the tick before this one is still running")
    with lock:
        if start == "champion" and (champion := champions.champion_of(home)):
            overrides |= starting_from(champion)
        # A new champion is a reason to train only if it is the one to write the answers.
        answers_itself = any(not generate.model for generate in settings.data.generations.values())
        inputs = _inputs(load_recipe(recipe, overrides) if answers_itself else settings, home, start)
        if last := records.recall(home, ".retrain", inputs):
            return _skipped(f"nothing has changed since {last['run_dir']} was {last['status']}")
        try:
            result = finetune(recipe, overrides)
        except Rejected as rejection:
            records.remember(home, ".retrain", inputs, _brief(rejection.result))
            raise
        records.remember(home, ".retrain", inputs, _brief(result))
        return result


def _inputs(recipe: Recipe, home: str, start: str) -> list[object]:
    """List all that decides a tick. Generated rows count by what they are made of, whether or not they are made."""
    pinned = pin(recipe, "prepare")
    generations = generations_of(pinned)
    pinned = replace(pinned, made={generation.number: generation.draft() for generation in generations})
    job = pinned.job(prepare(pinned))
    decisions = recipe.model_dump(mode="json", include={"gate", "publish"}, exclude_defaults=True)
    stages = [EvaluateJob.of(job).key(), ExportJob.of(job).key()]
    stages += [generation.rows_folder.removeprefix(recipe.store) for generation in generations]
    if recipe.evaluate.judge:
        stages.append(recipe.evaluate.judge.identity())
    return [job.run_dir.removeprefix(home), start, stages, decisions]


def _brief(result: RunResult) -> RunResult:
    return RunResult(run_dir=result["run_dir"], status=result["status"])


def _skipped(reason: str) -> RunResult:
    return RunResult(status="skipped", message=f"{SKIPPED} {reason}.")
