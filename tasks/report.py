"""A run's result.json and report.html."""

from tasks.release.catalogue import StoredRun
from tasks.release.run_result import RunResult, Status
from tasks.reporting.artifacts import show_markdown
from tasks.reporting.run_report import Report
from tasks.run import Run
from tasks.stage import stage
from tpu_engine.storage import store


@stage(retry_delays=(2, 10))
def report(run: Run, status: Status = "completed") -> RunResult:
    page = Report(StoredRun(run.directory), run.result(status))
    store.write_bytes(store.join(run.directory, "report.html"), page.html().encode())
    show_markdown(page.markdown(), key="report")
    return run.save_result(status)
