"""This handler converts a model's weights to Orbax arrays."""

from collections.abc import Sequence
from typing import Any

from tpu_engine.protocol.stages.convert import ConvertJob, ConvertResult
from tpu_engine.weights.convert.conversion import convert
from tpu_engine.weights.convert.model_source import pin_source


def run(job: ConvertJob, devices: Sequence[Any]) -> ConvertResult:
    manifest = convert(pin_source(job.recipe.model), job.converted, job.source)
    return ConvertResult(dtype=manifest["dtype"])
