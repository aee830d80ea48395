"""Locks on the orchestrator's machine. The kernel frees one when its last holder dies, so none goes stale."""

import fcntl
from pathlib import Path
from typing import IO

from tasks.dispatch.gang import OnEvent, log
from tpu_engine import store


def lock_path(folder: str) -> Path:
    if store.is_local(folder):  # Beside the folder, which a stage may empty.
        return Path(folder).with_name(f".{Path(folder).name}.lock")
    return store.cache_dir("locks") / store.digest(folder)


def lock_folder(folder: str, on_event: OnEvent | None) -> IO[str]:
    """Keep all else on this machine from writing a run or a converted model, until the file is closed."""
    return lock(lock_path(folder), f"Waiting for another podtune process that is working on {folder}", on_event)


def lock(path: Path, waiting: str, on_event: OnEvent | None) -> IO[str]:
    """With nobody to tell of a wait, it raises BlockingIOError instead."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("a")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if on_event is None:
            file.close()
            raise
        on_event(log(waiting))
        fcntl.flock(file, fcntl.LOCK_EX)
    return file
