"""The evaluate stage gets the scores and answers of the base model and, in a run, of the tuned one."""

from prefect import get_run_logger

from tasks.dispatch import Workers
from tasks.reporting.artifacts import show_markdown
from tasks.reporting.markdown import table
from tasks.reporting.outcome import scores_in_words
from tasks.reporting.score_tables import answer_table, score_table, scores_heading
from tasks.run import Run
from tasks.stage import Outcome, run_job, stage


@stage(retry_delays=(1, 10, 60))
def evaluate(run: Run, workers: Workers) -> Outcome:
    outcome = run_job(run.evaluate_job, workers)
    for model, found in outcome.result.items():
        if scores := scores_in_words(found):
            get_run_logger().info(f"The {model} model has {scores}.")
    tables = [table(*found) for found in (score_table(outcome.result), answer_table(outcome.result)) if found.rows]
    if run.data.eval:
        tables.insert(0, f"## {scores_heading(run.data.audit)}")
    show_markdown("\n\n".join(tables), key="evaluation")
    return outcome
