"""The export to the Hub, once for each export, card and repository."""

from huggingface_hub import constants
from prefect import get_run_logger
from prefect.artifacts import create_link_artifact

from tasks.run import Run
from tasks.stage import Outcome, stage
from tpu_engine import publish as engine
from tpu_engine import runs
from tpu_engine.card import model_card


@stage(2, 30, 120)
def publish(run: Run) -> Outcome:
    settings, done = run.recipe.publish, run.result()
    assert settings
    inputs = [constants.ENDPOINT, settings.model_dump(), done["export"], done["eval"]]
    result = earlier = runs.read_record(run.directory, "publish", inputs)
    if result is None:
        result = engine.publish(settings, run.directory, model_card(run.recipe, done))
        runs.write_record(run.directory, "publish", inputs, result)
    get_run_logger().info(f"publish: {result['url']}")
    create_link_artifact(result["url"], key="published-model")
    return Outcome(result, cached=earlier is not None)
