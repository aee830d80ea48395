"""Measuring the room on a disk, and recognising a full one whichever library met it, since no retry can mend that."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tpu_engine.errors import DiskFull, PodtuneError
from tpu_engine.storage import store

# tensorstore, safetensors, SQLite and datasets give no errno.
SIGNS = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "database or disk is full", "Not enough disk space")


def mentions_full_disk(text: str) -> bool:
    return any(sign in text for sign in SIGNS)


def as_disk_full(error: BaseException, folder: str) -> DiskFull | None:
    """Return the error to raise in place of `error`, if a full disk caused it. The work was writing to `folder`."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, DiskFull):
            return cause
        if not isinstance(cause, PodtuneError) and mentions_full_disk(str(cause)):  # Ours may quote a user's text.
            return DiskFull(_place(cause, folder))
        cause = cause.__cause__ or cause.__context__
    return None


@contextlib.contextmanager
def naming_full_disk(folder: str) -> Iterator[None]:
    """Turn an error that a full disk caused into `DiskFull`."""
    try:
        yield
    except Exception as error:
        if full := as_disk_full(error, folder):
            raise full from None
        raise


def _place(error: BaseException, folder: str) -> str:
    """Name the folder that is full. If the error names no file, blame the fullest place that podtune writes to."""
    if isinstance(error, OSError) and isinstance(error.filename, str):
        return os.path.dirname(os.path.abspath(error.filename))
    places = [folder] if folder and store.is_local(folder) else []
    with contextlib.suppress(OSError):
        places.append(str(store.cache_dir()))
    return min([*places, tempfile.gettempdir()], key=free_bytes)


def free_bytes(folder: str) -> int:
    """Return the free bytes of the disk that holds the folder, or that would hold it."""
    path = Path(folder).absolute()
    return shutil.disk_usage(next(part for part in (path, *path.parents) if part.exists())).free


def size_text(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"
