"""What each stage answers. The fields are the keys of `result.json`, and of what the commands print with `--json`."""

from typing import Any, NotRequired, TypedDict

ModelScores = dict[str, Any]
"""One model's scores by their names, beside `intervals`, `answers` and, for the tuned model, `versus`."""

Evaluation = dict[str, ModelScores]
"""Under `base`, `tuned` and `champion`."""


class Conversion(TypedDict):
    source: str
    revision: str | None
    directory: str


class TrainResult(TypedDict):
    steps: int
    resumed_from: int | None
    reference_seconds: float
    final_step: int  # Whose weights are exported.
    digest: NotRequired[str]  # Names those weights. Release 0.1.0 has none.


class ExportResult(TypedDict):
    dtype: str
    start_loss: NotRequired[float]
    trainer_loss: float
    reloaded_loss: float
    kept: NotRequired[float]  # The share of what training changed.
    note: NotRequired[str]
    digest: NotRequired[str]  # Names the files. Release 0.1.0 has none.


class GateCheck(TypedDict):
    passed: bool
    text: str


class Verdict(TypedDict):
    passed: bool
    reason: str | None
    checks: list[GateCheck]


class Publication(TypedDict):
    repo: str
    url: str
    commit: str
    tag: NotRequired[str]


def numbers(scores: ModelScores) -> dict[str, float]:
    """A model's scores, without its intervals and answers."""
    return {name: value for name, value in scores.items() if isinstance(value, float)}
