"""JAX leaves a quarter of a GPU unused, and pins at most 64 GiB of the host's memory. This lifts both limits."""

import os
from collections.abc import Mapping

import psutil

from tpu_engine.hardware.specs import GPU_MEMORY_SHARE

SHARING_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
)


def is_shared(env: Mapping[str, str]) -> bool:
    """Tell whether the user has chosen which GPUs a process takes, or how much of them. Otherwise it takes all."""
    return any(name in env for name in SHARING_VARIABLES)


def raise_limits() -> None:
    """Set the variables that the user has not set. JAX reads them when it takes its devices, and only on a GPU."""
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # This is the older name, and JAX refuses to have both.
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(GPU_MEMORY_SHARE))
    host_gib = psutil.virtual_memory().total // 2**30
    os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(host_gib))  # Memory is pinned only as it is used.
