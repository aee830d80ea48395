import gc
import os
from pathlib import Path

import tests.offline  # noqa: F401

# isort: split
import jax
import pytest

import tpu_engine.hardware  # noqa: F401 (It must come before JAX takes its devices.)

pytest.register_assert_rewrite("tests.quick_compiles")

from tests.quick_compiles import XLA_FLAGS  # noqa: E402

os.environ["XLA_FLAGS"] = XLA_FLAGS
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # In every child, its threads would spin for a while after the import.
jax.config.update("jax_num_cpu_devices", 8)  # Not through the environment: child processes keep one.
# A device that waits in a collective holds a thread. With none to spare, XLA can stall and abort.
os.environ["PJRT_NPROC"] = "24"
jax.devices()
del os.environ["PJRT_NPROC"]

# Kept between test runs and shared with children, because compiled programs are most of their time.
os.environ["PODTUNE_CACHE"] = str(Path(__file__).parents[1] / ".pytest_cache" / "podtune")
COMPILED = os.path.join(os.environ["PODTUNE_CACHE"], "compiled")
JAX_SETTINGS = {
    "compilation_cache_dir": COMPILED,
    "persistent_cache_min_compile_time_secs": 0,
    "traceback_in_locations_limit": 0,  # Noting where each operation was written slows lowering.
}
for name, value in JAX_SETTINGS.items():
    jax.config.update(f"jax_{name}", value)
    os.environ[f"JAX_{name.upper()}"] = str(value)

pytest_plugins = ["tests.quick_compiles", "tests.standins.gcs"]
pytest_plugins += ["tests.standins.prefect_server"]
pytest_plugins += ["tests.standins.sshd", "tests.standins.tpu_api", "tests.standins.kubernetes"]
pytest_plugins += ["tests.reference.environment", "tests.reference.fixture"]
pytest_plugins += ["tests.standins.hub", "tests.standins.endpoint"]
pytest_plugins += ["tests.inprocess", "tests.shared_steps", "tests.order", "tests.skips"]

MAPS = Path("/proc/self/maps")


def pytest_collection_finish():
    """The collector would otherwise search the libraries' objects again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def room_for_compiled_programs():
    """Each holds memory maps while JAX keeps it. At Linux's limit of 65,530 for a process, XLA crashes."""
    if MAPS.exists() and MAPS.read_bytes().count(b"\n") > 20_000:
        jax.clear_caches()
        gc.collect()
