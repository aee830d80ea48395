"""This handler uploads its host's share of an export's weights to the Hub."""

from collections.abc import Sequence
from typing import Any

import jax

from tpu_engine.protocol.events import StageResult
from tpu_engine.protocol.stages.upload import UploadJob
from tpu_engine.weights.export.upload import upload_blobs


def run(job: UploadJob, devices: Sequence[Any]) -> StageResult:
    largest_first = sorted(job.blobs, key=lambda blob: blob.size, reverse=True)
    upload_blobs(job.repo, largest_first[jax.process_index() :: jax.process_count()])
    return {}
