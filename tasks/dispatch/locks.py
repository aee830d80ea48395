"""Locks on the orchestrator's machine. The kernel frees one when its last holder dies, so none goes stale."""

import fcntl
from pathlib import Path
from typing import IO

from tasks.dispatch.gang import OnEvent
from tpu_engine import store


def lock_folder(folder: str, on_event: OnEvent) -> IO[str]:
    """Wait until nothing else on this machine writes a run or a converted model. Closing the file unlocks."""
    if store.is_local(folder):  # Beside the folder, which a stage may empty.
        path = Path(folder).with_name(f".{Path(folder).name}.lock")
    else:
        path = store.cache_dir("locks") / store.digest(folder)
    return lock(path, f"Waiting for another podtune process that is working on {folder}", on_event)


def lock(path: Path, waiting: str, on_event: OnEvent) -> IO[str]:
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("a")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        on_event({"event": "log", "level": "info", "message": waiting})
        fcntl.flock(file, fcntl.LOCK_EX)
    return file
