"""With this folder on PYTHONPATH, a job runs `scripted_stages` in place of the engine's, and all else is real."""

import sys

if sys.orig_argv[1:4] == ["-P", "-m", "tpu_engine"]:
    import scripted_stages

    sys.modules["tpu_engine.worker.handlers"] = scripted_stages
