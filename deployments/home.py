"""The pull step of every deployment."""

import os
from pathlib import Path


def enter() -> dict[str, str]:
    """Start in a folder that lasts. Prefect's own is deleted after the run, and a relative store with it."""
    folder = Path(os.environ.get("PODTUNE_HOME") or Path.home() / "podtune-runs").absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return {"directory": str(folder)}
