"""With this folder on PYTHONPATH, jobs take the CPU for an accelerator, which is faulty in the second process alone."""

import os
import sys

if sys.orig_argv[1:4] == ["-P", "-m", "tpu_engine"]:
    import pytest

    from tests.tpu_engine.planning import accelerator

    patch = pytest.MonkeyPatch()
    accelerator.take_the_cpu_for_one(patch)
    if os.environ["PODTUNE_RANK"] == "1":
        accelerator.break_sdpa(patch)
        accelerator.refuse(patch, {"step": [accelerator.NO_HBM] * 2})
