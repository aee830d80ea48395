"""The train stage runs on the leased workers. A retry resumes from the newest checkpoint."""

from prefect import get_run_logger

from tasks.checks.run_warnings import warn_of_stopped_runs
from tasks.dispatch import Workers
from tasks.prefect_internals import TerminationSignal
from tasks.reporting.artifacts import show_markdown
from tasks.reporting.labels import note_run_folder
from tasks.reporting.markdown import table
from tasks.reporting.outcome import what_is_saved
from tasks.run import Run
from tasks.stage import Outcome, run_job, stage
from tpu_engine.errors import Stopped
from tpu_engine.methods.registry import training_figure
from tpu_engine.storage import runs

ROWS_SHOWN = 20


@stage(retry_delays=(1, 10, 60))
def train(run: Run, workers: Workers) -> Outcome:
    warn_of_stopped_runs(run)
    run.describe()
    note_run_folder(run.directory)
    try:
        outcome = run_job(run.train_job, workers)
    except Stopped as stop:
        stop.result = run.save_result("stopped")
        raise
    except TerminationSignal as termination:
        sentence = what_is_saved(run.directory)
        get_run_logger().info(sentence)
        termination.add_note(sentence)
        raise
    sample = _evenly_spaced(runs.read_metrics(run.directory))
    figure = training_figure(run.recipe, next(iter(sample), {}))
    columns = ("step", figure, "learning_rate", "grad_norm", "tokens_per_second")
    show_markdown(table(columns, [[f"{row[c]:.6g}" for c in columns] for row in sample]), key="training")
    return outcome


def _evenly_spaced(rows: list[runs.MetricsRow]) -> list[runs.MetricsRow]:
    """Pick at most `ROWS_SHOWN` of the rows, ending with the last."""
    stride = len(rows) // ROWS_SHOWN + 1
    return rows[(len(rows) - 1) % stride :: stride]
