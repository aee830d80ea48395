"""Importing large libraries quickly, at the start of a process."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pause the collector during the block, and have it pass over all that exists at the end.

    Importing JAX or Prefect makes millions of objects that never die, and searching those takes a third of the time.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
