"""A command shows these things while a flow runs, and when it ends."""

import contextlib
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, cast

from rich.console import Console
from rich.table import Table

from tasks.reporting import warnings
from tasks.reporting.causes import known_cause
from tasks.reporting.cost import Cost, cost_in_words
from tpu_engine.errors import Stopped, printable

if TYPE_CHECKING:
    from flows.cli.progress import Display

CommandResult = dict[str, Any]


@contextlib.contextmanager
def reporting(as_json: bool) -> Iterator[Callable[..., None]]:
    """Yield the function that prints the result. All else, a child process's output too, goes to stderr."""
    sys.stdout.flush()
    with open(os.dup(1), "w") as stdout:
        os.dup2(2, 1)

        def report(result: CommandResult, with_warnings: bool = True) -> None:
            if with_warnings:
                result = result | {"warnings": warnings.collected()}
            if as_json:
                print(json.dumps(result), file=stdout, flush=True)
            else:
                summarise(result, console(stdout))

        try:
            yield report
        except Exception as error:
            so_far = getattr(error, "result", None) or {"status": "stopped" if isinstance(error, Stopped) else "failed"}
            if as_json or so_far["status"] == "rejected":
                report({**so_far, "error": known_cause(error) or str(error)})
            raise


@contextlib.contextmanager
def showing_warnings() -> Iterator[None]:
    """Collect a command's warnings, and print them all when it ends, however it ends."""
    with warnings.collecting() as found:
        try:
            yield
        finally:
            for sentence in found:
                print(f"Warning: {printable(sentence)}", file=sys.stderr)


def console(file: Any) -> Console:
    return Console(file=file, markup=False, highlight=False, emoji=False, force_jupyter=False)


def summarise(result: CommandResult, console: Console) -> None:
    if "message" in result:
        return console.print(printable(result["message"]), soft_wrap=True)
    if "best" in result:
        return _show_sweep(result, console)
    if "bench" in result:
        from tpu_engine.planning.on_devices.timings import BenchResult, bench_report

        return console.print(bench_report(BenchResult.model_validate(result["bench"])), soft_wrap=True)
    if "fits" in result or "slices" in result:
        return _show_plans(result.get("slices", [result]), console)
    if list(result["stages"]) in (["prepare"], ["generate", "prepare"]):
        from tasks.reporting.audit_report import show

        return show(result["data"], console)
    from tpu_engine.data.audit.records import scored_rows_label
    from tpu_engine.protocol.stages.evaluate import measured_names, numbers

    scores = result.get("eval", {})
    for prompt in scores.get("base", {}).get("answers", ()):
        console.print(f"\nPrompt: {printable(prompt)}", style="bold", soft_wrap=True)
        for label, found in zip(("Before", "After"), scores.values(), strict=False):
            console.print(f"{label}: {printable(found['answers'][prompt])}", soft_wrap=True)
    if numbers(scores.get("base", {})):
        table = Table(scored_rows_label(result["data"]), *scores)
        for name in measured_names(scores):
            table.add_row(
                printable(name), *(f"{found[name]:.4f}" if name in found else "" for found in scores.values())
            )
        console.print("", table)
    if "summary" in result:
        console.print(printable(result["summary"]), soft_wrap=True)
    lines = {
        "Stages": ", ".join(f"{name} {state}" for name, state in result["stages"].items()),
        "Run": result.get("run_dir"),
        "Converted": None if "data" in result else result["convert"]["directory"],
        "Model": result.get("model_dir"),
        "Report": result.get("report"),
        "Adapter": result.get("adapter_dir"),
        "Published": result.get("publish", {}).get("url"),
        "Leased": cost_in_words(cast(Cost, result)),
    }
    console.print("\n".join(f"{label}: {printable(value)}" for label, value in lines.items() if value), soft_wrap=True)


def _show_sweep(result: Any, console: Console) -> None:
    from tasks.reporting.sweep_report import ranking_table

    ranking = ranking_table(result)
    table = Table(*map(printable, ranking.header))
    for column in table.columns:
        column.overflow = "fold"
    for row in ranking.rows:
        table.add_row(*map(printable, row))
    console.print(table)
    lines = [result["summary"], f"Model: {result['model_dir']}", f"Report: {result['report']}"]
    if cost := cost_in_words(result):
        lines.append(f"Leased: {cost}")
    console.print("\n".join(map(printable, lines)), soft_wrap=True)


def _show_plans(results: list[CommandResult], console: Console) -> None:
    from tpu_engine.planning.plans import Plan, plan_table

    tables = [plan_table(Plan.model_validate(result)) for result in results]
    blocks = ["\n".join(f"{label:<10} {text}" for label, text in table) for table in tables]
    console.print("\n\n".join(blocks), soft_wrap=True)


@contextlib.contextmanager
def following(style: str, every: int, display: "Display | None" = None) -> Iterator[None]:
    """Show the stages' own messages and progress in place of Prefect's log, which the server still gets whole."""
    from flows.cli.progress import progress_display
    from tasks.dispatch.launch.gang import WAITING_FOR_SAVE
    from tasks.stage import PROGRESS
    from tpu_engine.protocol.events import StepEvent

    screen = console(sys.stderr)
    shown = display or progress_display(screen, style)
    draws = style != "json"

    def show_progress(record: Any) -> None:
        event = record.msg
        if not isinstance(event, StepEvent):
            if draws:
                shown.show_work(event)
        elif event.step % every == 0 or event.step == event.steps:
            if draws:
                shown.show_step(event)
            else:
                print(json.dumps(event.model_dump()), file=sys.stderr, flush=True)

    def show_log(record: logging.LogRecord) -> None:
        is_ours = record.name.endswith("_runs") and not record.pathname.startswith(prefect_folder)
        is_news = record.levelno == logging.WARNING or "Retry " in record.getMessage()
        is_shown_already = hasattr(record, "is_step") or (draws and hasattr(record, "is_progress"))
        if (is_ours or is_news) and not is_shown_already:
            label = "Warning: " if record.levelno == logging.WARNING else ""
            hint = " A second Ctrl-C cuts that short." if record.getMessage() == WAITING_FOR_SAVE else ""
            screen.print(label + printable(record.getMessage()) + hint, soft_wrap=True)

    prefect_folder = sys.modules["prefect"].__path__[0] + os.sep
    usual_handlers = logging.getLogger().handlers
    logging.getLogger().handlers = [_Handler(show_log)]
    PROGRESS.handlers = [_Handler(show_progress)]
    PROGRESS.setLevel(logging.INFO)
    logging.raiseExceptions = False  # Prefect would print each log that its server refuses; the run warns once.
    try:
        yield
    finally:
        shown.close()
        if display:  # A command's process is about to end, and Prefect's last words would bury its own.
            logging.getLogger().handlers = usual_handlers
            PROGRESS.handlers = []
            logging.raiseExceptions = True


class _Handler(logging.Handler):
    def __init__(self, show: Callable[[logging.LogRecord], None]) -> None:
        super().__init__()
        self.show = show

    def emit(self, record: logging.LogRecord) -> None:
        self.show(record)
