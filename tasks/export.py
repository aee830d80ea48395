"""The export stage writes the trained weights as a Hugging Face model, reads that back and compares the two."""

from tasks.dispatch import Workers
from tasks.dispatch.leases import locks
from tasks.release.catalogue import StoredRun
from tasks.reporting.artifacts import show_markdown
from tasks.reporting.markdown import table
from tasks.run import Run
from tasks.stage import Outcome, Relay, run_job, stage
from tpu_engine.storage import exports


@stage(retry_delays=(1, 10, 60))
def export(run: Run, workers: Workers) -> Outcome:
    outcome = run_job(run.export_job, workers)
    show_markdown(table(["export", ""], outcome.result.items()), key="export")
    return outcome


def install_export(run: Run, has_passed: bool) -> None:
    """Put a staged export in the place of the run's model. One that has not passed the gate replaces no champion's."""
    stored = StoredRun(run.directory)
    if run.export_folder() == run.directory or (not has_passed and stored.was_promoted):
        return
    with locks.exclusive(run.directory, Relay()), locks.exclusive(stored.home, Relay()):
        if run.export_folder() != run.directory:  # Another flow may have installed it, or staged another, meanwhile.
            exports.install(run.directory)
