"""A tiny model's program runs once or twice, so optimising its machine code is all cost.

Runs are compared bit for bit across processes, so a test's children and hosts compile as the test does.
"""

import os

import jax
import pytest

VARIABLE = "JAX_DISABLE_MOST_OPTIMIZATIONS"
# A process reads these once, so the test's own always has them. They make a real model's steps a tenth slower.
XLA_FLAGS = " ".join(
    [
        "--xla_cpu_use_fusion_emitters=false",  # The older code generator takes half the time.
        "--xla_backend_optimization_level=1",  # At the default level it takes three times as long as the newer.
        "--xla_cpu_parallel_codegen_split_count=1",  # The tests keep both cores busy already.
    ]
)
OPTIMISED = ("test_smollm2.py", "quickstart")  # In the ids of tests with large programs.


def compiler_env(shares_programs=False):
    """For a stand-in host, which inherits nothing. If it does not share our programs, the store keeps its own."""
    names = [VARIABLE, "JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "XLA_FLAGS", "OPENBLAS_NUM_THREADS"]
    if shares_programs:
        names += ["JAX_COMPILATION_CACHE_DIR", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"]
    return {name: os.environ[name] for name in names if name in os.environ}


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    is_tiny = not any(word in item.nodeid for word in OPTIMISED)
    if os.environ.get(VARIABLE) != str(is_tiny):
        jax.clear_caches()  # They do not tell the two kinds of program apart.
    os.environ[VARIABLE] = str(is_tiny)
    os.environ["XLA_FLAGS"] = XLA_FLAGS if is_tiny else ""  # So some children compile as a user's do.
    jax.config.update("jax_disable_most_optimizations", is_tiny)
