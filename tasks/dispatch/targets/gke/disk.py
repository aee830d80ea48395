"""A pod asks for room for all that it writes, since Autopilot gives it 1 GiB otherwise, and evicts it beyond that.

Weights, checkpoints and exports take none: they pass between the store and the devices through memory.
"""

import math
from collections.abc import Sequence

from tpu_engine.protocol.job import Job
from tpu_engine.recipe.compute import Compute
from tpu_engine.storage import store

RESOURCE = "ephemeral-storage"
LIBRARIES_GIB = 5  # The libraries with libtpu take under half of it, and uv may keep a second copy in its cache.
PACKAGES_GIB = 8  # The size of compute.packages cannot be known. This is a guess at PyTorch with NVIDIA's libraries.
TASKS_GIB = 8  # Nor can that of the data which the harness downloads for its tasks.
WORKING_GIB = 2  # This is for logs, tokenizers, W&B's files and Xet's index of what it has uploaded.
SPARE_GIB = 4  # The later runs of a sweep may bring this much new data, and keep their pods.


def needed_gib(compute: Compute, jobs: Sequence[Job]) -> int:
    """Estimate how much of its node's disk a pod fills by doing these jobs."""
    folders = {folder for job in jobs for folder in job.prepared_folders()}
    data_bytes = sum(size for folder in folders for size in store.files(folder).values())
    needed = WORKING_GIB + math.ceil(data_bytes / 2**30)
    if not compute.python:
        needed += LIBRARIES_GIB + (PACKAGES_GIB if compute.packages else 0)
    if any(job.recipe.evaluate.tasks for job in jobs):
        needed += TASKS_GIB
    return needed
