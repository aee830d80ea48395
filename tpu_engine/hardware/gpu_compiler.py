"""The `gpu-compiler` extra is XLA's GPU compiler and NVIDIA's assembler, without the libraries that a GPU needs.

This module finds their files, and loads no JAX.
"""

import importlib.util
import sys
import types
from importlib import metadata
from pathlib import Path

PLUGIN = "jax_plugins.xla_cuda13"


def is_installed() -> bool:
    return _has("jax-cuda13-pjrt") and _has("nvidia-cuda-nvcc")


def library() -> Path:
    return Path(str(metadata.distribution("jax-cuda13-pjrt").locate_file("jax_plugins/xla_cuda13/xla_cuda_plugin.so")))


def cuda_folder() -> Path:
    return Path(str(metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13")))


def hide_from_jax() -> None:
    """Keep JAX from taking the compiler alone for a broken GPU installation, which it would report at every start."""
    if importlib.util.find_spec("jax_plugins") and not importlib.util.find_spec("jax_cuda13_plugin"):
        idle = types.ModuleType(PLUGIN)
        vars(idle)["initialize"] = lambda: None
        sys.modules.setdefault(PLUGIN, idle)


def _has(distribution: str) -> bool:
    return any(metadata.distributions(name=distribution))
