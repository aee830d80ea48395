"""This handler times a training step."""

from collections.abc import Sequence
from typing import Any

from tpu_engine.planning.on_devices.step_timer import time_settings
from tpu_engine.protocol.events import StageResult
from tpu_engine.protocol.stages.plan import BenchJob


def run(job: BenchJob, devices: Sequence[Any]) -> StageResult:
    return time_settings(job, devices).model_dump(mode="json")
