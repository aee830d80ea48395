"""A sweep's result lists its runs by rank, and its report draws their curves on one chart."""

import posixpath
from typing import Any, NotRequired, TypedDict
from urllib.parse import quote

from tasks.release.catalogue import StoredRun
from tasks.release.run_result import RunResult
from tasks.reporting import markdown
from tasks.reporting.artifacts import show_markdown
from tasks.reporting.charts import COLOURS, Line, chart, held_out_line, training_line
from tasks.reporting.cost import Cost, cost_in_words
from tasks.reporting.outcome import score_title
from tasks.reporting.page import Section, gate_section, model_places, rejection, render, with_rows
from tasks.reporting.score_tables import TextTable
from tpu_engine.data.audit.records import scores_training_data
from tpu_engine.evaluation.score_names import EVEN
from tpu_engine.methods.registry import training_figure
from tpu_engine.storage import runs, store

RUNS_NOTE = "The charts name the runs by rank. An arrow marks a run that leaves the scale, and is drawn along the edge."


class SweepRun(TypedDict):
    overrides: dict[str, Any]
    run_dir: str | None
    score: float | None  # It is None if the run failed.
    error: NotRequired[str]


class SweepResult(Cost):
    status: str
    ended: str  # Of two sweeps with the same run, the later one decides whether it is outranked.
    summary: str
    ranked_by: str
    runs: list[SweepRun]  # The best comes first.
    best: SweepRun
    result: RunResult  # This is the best run's own result.
    model_dir: str | None
    report: str
    warnings: list[str]


def ranking_table(result: SweepResult) -> TextTable:
    rows = []
    for rank, run in enumerate(result["runs"], 1):
        score = f"failed: {run.get('error')}" if run["score"] is None else f"{run['score']:.4g}"
        fingerprint = (run["run_dir"] or "").rpartition("/")[2]
        rows.append([f"#{rank}", *map(str, run["overrides"].values()), score, fingerprint])
    return TextTable(["rank", *result["best"]["overrides"], result["ranked_by"], "run"], rows)


def write_report(name: str, result: SweepResult) -> None:
    winner = result["result"]
    charts = _charts(result)
    places = model_places(winner)
    folders = [run["run_dir"] for run in result["runs"] if run["run_dir"]]
    reports = {StoredRun(folder).fingerprint: store.join(folder, "report.html") for folder in folders}
    # A relative link holds wherever the store is copied or served.
    links = {run: quote(posixpath.relpath(uri, posixpath.dirname(result["report"]))) for run, uri in reports.items()}
    sections = with_rows([Section("Runs", ranking_table(result), RUNS_NOTE, links=links), gate_section(winner)])
    reason = rejection(winner)
    cost = cost_in_words(result)
    shown = {"rejection": reason, "places": places, "cost": cost, "charts": charts, "sections": sections}
    store.write_bytes(result["report"], render("sweep_report.html", name=name, result=result, **shown).encode())

    parts = [markdown.text(sentence) for sentence in (result["summary"], reason) if sentence]
    parts += [f"{label}: {markdown.text(place)}" for label, place in places.items()]
    if cost:
        parts.append(f"Cost: {markdown.text(cost)}")
    parts += [f"![{title}]({uri})" for title, uri in charts.items()]
    parts += [section.markdown() for section in sections]
    parts.append(Section("Reports", TextTable(["run", "report"], [list(pair) for pair in reports.items()])).markdown())
    show_markdown("\n\n".join(parts), key="sweep")


def _charts(result: SweepResult) -> dict[str, str]:
    """Draw the curves of the best runs, each named by its rank, on scales that suit the winner and its base model."""
    winner = result["result"]
    best = enumerate(result["runs"][: len(COLOURS)], 1)
    metrics = {f"#{rank}": runs.read_metrics(run["run_dir"]) for rank, run in best if run["run_dir"]}
    assert winner["run_dir"]
    figure = training_figure(StoredRun(winner["run_dir"]).recipe(), next(iter(metrics["#1"]), {}))
    score = result["ranked_by"]
    evaluated = score_title(score, scores_training_data(winner["data"]))
    charts = {}

    def draw(title: str, lines: dict[str, Line], also_in_focus: list[float]) -> None:
        if any(lines.values()):
            charts[title] = chart(title, lines, focus=[value for _, value in lines["#1"]] + also_in_focus)

    draw(f"Training {figure}", {rank: training_line(figure, rows) for rank, rows in metrics.items()}, [])
    held_out = {rank: held_out_line(score, rows) for rank, rows in metrics.items()}
    draw(evaluated[0].upper() + evaluated[1:], held_out, [winner["eval"]["base"].get(score, EVEN)])
    return charts
