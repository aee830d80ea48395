"""This handler grades its host's share of a source's samples."""

from collections.abc import Sequence
from typing import Any

import jax

from tpu_engine.generation.synthetic.grading import grade_share
from tpu_engine.protocol.events import StageResult
from tpu_engine.protocol.stages.generate import GradeJob


def run(job: GradeJob, devices: Sequence[Any]) -> StageResult:
    grade_share(job, jax.process_index(), jax.process_count())
    return {}
