"""Scores and answers of the base model and, in a run, of the tuned one."""

from tasks.dispatch import Workers
from tasks.reporting.artifacts import show_markdown
from tasks.reporting.markdown import table
from tasks.reporting.score_tables import answer_table, score_table
from tasks.run import Run
from tasks.stage import Outcome, run_job, stage


@stage(retry_delays=(1, 10, 60))
def evaluate(run: Run, workers: Workers) -> Outcome:
    outcome = run_job(run.job("evaluate"), workers)
    tables = [table(*found) for found in (score_table(outcome.result), answer_table(outcome.result)) if found.rows]
    show_markdown("\n\n".join(tables), key="evaluation")
    return outcome
