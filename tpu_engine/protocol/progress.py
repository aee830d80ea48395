"""Long work reports its progress.

That draws the user's bar, and keeps `compute.max_silence` from taking a slow job for a dead one.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar

from tpu_engine.protocol.events import OnEvent, ProgressEvent

SECONDS_BETWEEN_REPORTS = 1.0

_listener: ContextVar[OnEvent | None] = ContextVar("progress_listener", default=None)


@contextlib.contextmanager
def reporting_progress(on_event: OnEvent) -> Iterator[None]:
    """Send the progress of work that starts in the block to `on_event`. Outside such a block, work is silent."""
    token = _listener.set(on_event)
    try:
        yield
    finally:
        _listener.reset(token)


class Progress:
    """This counts a process's share of one piece of work, in any unit. Any thread may advance it.

    It reports only when work is done, never by a timer, so that a job that hangs still falls silent.
    """

    def __init__(self, work: str, total: int) -> None:
        self.work = work
        self.total = total
        self.done = 0
        self._on_event = _listener.get()
        self._lock = threading.Lock()
        self._report()

    def advance(self, amount: int = 1) -> None:
        with self._lock:
            self.done = min(self.done + amount, self.total)
            if self.done == self.total or time.monotonic() - self._reported_at >= SECONDS_BETWEEN_REPORTS:
                self._report()

    def _report(self) -> None:
        self._reported_at = time.monotonic()
        if self._on_event and self.total:
            self._on_event(ProgressEvent(work=self.work, done=self.done, total=self.total))
