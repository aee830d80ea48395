"""The trained weights as a Hugging Face model, read back and compared."""

from tasks.artifacts import show_markdown
from tasks.dispatch import Workers
from tasks.run import Run
from tasks.stage import Outcome, run_job, stage
from tpu_engine import store
from tpu_engine.markdown import table


@stage(1, 10, 60)
def export(run: Run, workers: Workers) -> Outcome:
    outcome = run_job(run.job("export"), workers)
    facts = {"folder": store.join(run.directory, "model"), **outcome.result}
    show_markdown(table(["export", ""], facts.items()), key="export")
    return outcome
