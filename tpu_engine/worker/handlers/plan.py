"""This handler finds out whether a run fits a slice."""

from collections.abc import Sequence
from typing import Any

from tpu_engine.planning.search import plan
from tpu_engine.protocol.events import StageResult
from tpu_engine.protocol.stages.plan import PlanJob


def run(job: PlanJob, devices: Sequence[Any]) -> StageResult:
    return plan(job).model_dump(mode="json")
