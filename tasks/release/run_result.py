"""These records describe a run's `result.json`, which is also what its flow returns."""

from typing import Literal, TypedDict

from pydantic import JsonValue

from tasks.reporting.cost import Cost
from tpu_engine.data.audit.records import Audit
from tpu_engine.protocol.events import StageResult
from tpu_engine.protocol.results import Conversion, Publication, Verdict
from tpu_engine.protocol.stages.evaluate import Evaluation
from tpu_engine.protocol.stages.export import ExportResult
from tpu_engine.protocol.stages.train import TrainResult

Status = Literal[
    "completed", "stopped", "rejected", "unpublished", "ungated", "unranked", "outranked", "skipped", "damaged"
]


class ChosenSetting(TypedDict):
    """This says what a key that the recipe left to `auto` became, and why."""

    key: str
    value: JsonValue
    reason: str


class RunResult(Cost, total=False):
    """A stage's key is there if the flow came to that stage."""

    format: int
    status: Status
    message: str  # This says why a tick of retraining was skipped.
    summary: str  # This says whether the model is better, and by how much.
    change: Literal["better", "worse", "unclear"]  # This is the summary in a word.
    main_score: str  # This names the score in `eval` that the summary is about.
    # This is the gain on the base in the main score, so more is better. It is None if nothing measured it.
    gain: float | None
    warnings: list[str]
    run_dir: str | None
    model_dir: str | None
    adapter_dir: str | None
    report: str | None
    stages: dict[str, Literal["ran", "cached"]]
    generate: StageResult  # Its `files` have the rows that each generating source made.
    convert: Conversion
    data: Audit
    chosen: list[ChosenSetting]
    plan: StageResult  # This is a `Plan`, as JSON.
    train: TrainResult
    export: ExportResult
    eval: Evaluation
    judge: StageResult  # For the base and the champion, this counts the verdicts.
    gate: Verdict
    publish: Publication
    chain: dict[str, "RunResult"]  # Each run of a chain is here under its method.
