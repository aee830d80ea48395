"""Scores and answers of the base model and, in a run, of the tuned one."""

from prefect.artifacts import create_markdown_artifact

from tasks.dispatch import Workers
from tasks.run import Run
from tasks.stage import Outcome, run_job, stage
from tpu_engine.card import score_table
from tpu_engine.markdown import table


@stage(1, 10, 60)
def evaluate(run: Run, workers: Workers) -> Outcome:
    outcome = run_job(run.job("evaluate"), workers)
    scores, prompts = outcome.result, run.recipe.evaluate.prompts
    answers = [[prompt, *(found["answers"][prompt] for found in scores.values())] for prompt in prompts]
    tables = [score_table(scores), table(["prompt", *scores], answers) if answers else ""]
    create_markdown_artifact("\n\n".join(tables), key="evaluation")
    return outcome
