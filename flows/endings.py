"""This module decides how a flow's end looks in Prefect: its state, its last message, and its line in the list of runs.

The states keep Prefect's own names, because its lists and filters leave out runs whose states have any other.
"""

import logging
from collections.abc import Mapping
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.logging.loggers import flow_run_logger
from prefect.states import Completed, Failed, State

from tasks.reporting.causes import known_cause
from tasks.reporting.cost import cost_in_words
from tasks.reporting.labels import run_folder_of, send_verdict, show_verdict
from tasks.reporting.outcome import saved_step, scores_in_words, what_is_saved
from tasks.stage import RESUMES
from tpu_engine.errors import PodtuneError, Stopped

SKIPPED = "Skipped:"  # A skipped run's message begins with this.


def hide_known_tracebacks() -> None:
    """Keep Prefect from logging the traceback of a known cause. The state that it logs next has the sentence."""
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_has_no_known_cause)


def _has_no_known_cause(record: logging.LogRecord) -> bool:
    return not (record.exc_info and known_cause(record.exc_info[1]))


def failed_state(error: BaseException) -> State | None:
    """Return the state for an error whose cause is known. A caller still gets the error."""
    cause = known_cause(error)
    if cause is None:
        return None
    result = getattr(error, "result", None) or {}
    return Failed(message=_message(cause, result, {"Report": result.get("report")}), data=error)


def completed_state(result: Any) -> Any:
    """Wrap a result that has something to say in a state whose message Prefect shows. A caller still gets it."""
    if not isinstance(result, dict):
        return result
    opening = result.get("message") or result.get("summary") or _base_scores(result)
    message = _message(opening, result, {"Model": result.get("model_dir"), "Report": result.get("report")})
    return Completed(message=message, data=result) if message else result


def _message(opening: str, result: Any, places: Mapping[str, str | None]) -> str:
    parts = [opening]
    if cost := cost_in_words(result):
        parts.append(f"Leased: {cost}.")
    parts += [f"{label}: {place}" for label, place in places.items() if place]
    return " ".join(parts).strip()


def _base_scores(result: Mapping[str, Any]) -> str:
    scores = scores_in_words(result.get("eval", {}).get("base", {}))
    return f"The model has {scores}." if scores else ""


def send_verdict_of(ending: object) -> None:
    """Show the verdict and the score of a flow's result, or of its error, in the list of runs."""
    if isinstance(ending, Stopped):
        return send_verdict("stopped")
    result = ending.result if isinstance(ending, PodtuneError) else ending
    if not isinstance(result, dict):
        return
    run = result.get("result", result)  # A sweep has its best run's result.
    name = result.get("ranked_by") or run.get("main_score")
    scores = run.get("eval", {})
    value = (scores.get("tuned") or scores.get("base", {})).get(name)
    score = "" if value is None else f"{name} {value:.4g}"
    if result.get("status") in ("rejected", "skipped"):
        send_verdict(result["status"], score)
    elif score:
        send_verdict(run.get("change", "scored"), score)


def show_cancelled(run_id: UUID) -> None:
    """Name the saved step in a cancelled run's log and in its name. The worker words the state's message itself."""
    with get_client(sync_client=True) as client:
        flow_run = client.read_flow_run(run_id)
    flow_run_logger(flow_run).info(what_is_kept(flow_run))
    folder = run_folder_of(flow_run)
    step = saved_step(folder) if folder else None
    show_verdict(run_id, "cancelled", f"step {step} saved" if step else "")


def what_is_kept(flow_run: FlowRun) -> str:
    """Say what a flow run that was called off has saved of the run that it trained last."""
    folder = run_folder_of(flow_run)
    return what_is_saved(folder) if folder else RESUMES
