"""The `retrain` flow is one tick of scheduled retraining."""

from typing import Literal

from flows.endings import SKIPPED
from flows.finetune import finetune
from flows.pipeline import Overrides, pipeline, starting_from
from tasks.dispatch.leases.locks import lock_folder
from tasks.pin import pin, read_recipe
from tasks.prepare import prepare
from tasks.release.run_result import RunResult
from tpu_engine.errors import Rejected
from tpu_engine.protocol.stages.evaluate import EvaluateJob
from tpu_engine.protocol.stages.export import ExportJob
from tpu_engine.recipe import load_recipe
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
        pinned = pin(settings, "prepare")
        job = pinned.job(prepare(pinned))
        # The champion is no input: promoting one, or rolling one back, is no reason to train.
        decisions = settings.model_dump(mode="json", include={"gate", "publish"}, exclude_defaults=True)
        stages = [EvaluateJob.of(job).key(), ExportJob.of(job).key()]
        inputs = [job.run_dir.removeprefix(home), start, stages, decisions]
        if last := records.recall(home, ".retrain", inputs):
            return _skipped(f"nothing has changed since {last['run_dir']} was {last['status']}")
        if start == "champion" and (champion := champions.champion_of(home)):
            overrides |= starting_from(champion)
        try:
            result = finetune(recipe, overrides)
        except Rejected as rejection:
            records.remember(home, ".retrain", inputs, _brief(rejection.result))
            raise
        records.remember(home, ".retrain", inputs, _brief(result))
        return result


def _brief(result: RunResult) -> RunResult:
    return RunResult(run_dir=result["run_dir"], status=result["status"])


def _skipped(reason: str) -> RunResult:
    return RunResult(status="skipped", message=f"{SKIPPED} {reason}.")
