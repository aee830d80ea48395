import os
from pathlib import Path

import tests.offline  # noqa: F401

# Kept between test runs, because compiled programs are most of their time.
os.environ["PODTUNE_CACHE"] = str(Path(__file__).parents[1] / ".pytest_cache" / "podtune")

pytest_plugins = ["tests.standins.gcs"]
pytest_plugins += ["tests.standins.prefect_server"]
