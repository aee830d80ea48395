"""With this folder on PYTHONPATH, Python seldom collects garbage, so that Prefect starts a third sooner."""

import gc

gc.set_threshold(100_000)
