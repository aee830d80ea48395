"""The report stage writes a run's result.json and report.html."""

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
    page.save()
    show_markdown(page.markdown(), key="report")
    return run.save_result(status)


def restate(run: StoredRun, status: Status) -> None:
    """Change the status in a finished run's result and report."""
    result = run.result()
    if not result:  # It has been pruned meanwhile.
        return
    result["status"] = status
    Report(run, result).save()
    store.write_json(store.join(run.directory, "result.json"), result)
