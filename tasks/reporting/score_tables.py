"""An evaluation becomes tables of text here, for the report, the model card and Prefect."""

from typing import NamedTuple

from tpu_engine.data.audit.records import Audit, scores_training_data
from tpu_engine.protocol.stages.evaluate import Evaluation, measured_names


class TextTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def score_table(scores: Evaluation) -> TextTable:
    """Tabulate the scores, with a column for each model and each comparison, and with 95% intervals."""
    versus = scores.get("tuned", {}).get("versus", {})
    rows = []
    for name in measured_names(scores):
        own = [_cell(".4g", found.get(name), found["intervals"].get(name)) for found in scores.values()]
        differences = [_cell("+.3g", **compared.get(name, {})) for compared in versus.values()]
        rows.append([name, *own, *differences])
    return TextTable(["score", *scores, *(f"tuned - {other}" for other in versus)], rows)


def scores_heading(audit: Audit) -> str:
    return f"{'Scores on training data' if scores_training_data(audit) else 'Held-out scores'}, with 95% intervals"


def verdict_table(scores: Evaluation) -> TextTable:
    counted = scores.get("tuned", {}).get("judge", {}).get("verdicts", {})
    keys = ("wins", "ties", "losses", "left_out", "unreadable")
    rows = [[model, *(f"{counts[key]:,}" for key in keys)] for model, counts in counted.items()]
    return TextTable(["against", "won", "tied", "lost", "prompts left out", "unreadable verdicts"], rows)


def answer_table(scores: Evaluation) -> TextTable:
    prompts = scores.get("base", {}).get("answers", ())
    rows = [[prompt, *(found["answers"][prompt] for found in scores.values())] for prompt in prompts]
    return TextTable(["prompt", *scores], rows)


def _cell(format_spec: str, difference: float | None = None, interval: list[float] | None = None) -> str:
    shown = "" if difference is None else f"{difference:{format_spec}}"
    if not interval:
        return shown
    low, high = interval
    return f"{shown} ({low:{format_spec}} to {high:{format_spec}})"
