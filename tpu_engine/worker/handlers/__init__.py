"""A handler does a stage's work on a host. Its file is named after the stage, and imported only when that runs."""

import importlib
import logging
from collections.abc import Sequence
from typing import Any

import jax

from tpu_engine.protocol.job import Job, Result


def run(job: Job[Result], devices: Sequence[Any] | None = None) -> Result:
    """Do a job on the given devices, or on all. A job that is already done returns its result."""
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax warns of its own inner workings.
    handler = importlib.import_module(f"{__name__}.{job.stage}")
    return handler.run(job, devices or jax.devices())
