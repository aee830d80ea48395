"""A process that has finished a job gets the next from its mailbox, so that Python and JAX start once for a lease."""

import signal
import threading
import time
from pathlib import Path

from tpu_engine.storage import store

WAIT_SECONDS = 60  # A process that gets no job for this long leaves, and frees its chips.
POLL_SECONDS = 0.01


class Mailbox:
    """A mailbox is a process's job file, with a marker beside it while the process waits.

    Only one side can remove the marker. If the sender does, the job is delivered; if the process does, it leaves.
    """

    def __init__(self, job_file: Path) -> None:
        self.job_file = job_file
        self.marker = job_file.with_suffix(".waiting")

    @property
    def is_open(self) -> bool:
        return self.marker.exists()

    def open(self) -> None:
        self.marker.touch()

    def deliver(self, job: str) -> bool:
        """Give the process a job's JSON, and say whether it was still waiting for one."""
        if not self.is_open:
            return False
        store.write_bytes(str(self.job_file), job.encode())
        return self._close()

    def wait(self, told_to_stop: threading.Event) -> bool:
        """Wait for a delivery, and say whether the file now holds a job to do. SIGTERM ends the wait."""
        signals: list[int] = []
        previous = signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
        deadline = time.monotonic() + WAIT_SECONDS
        while self.is_open and time.monotonic() < deadline and not (signals or told_to_stop.is_set()):
            time.sleep(POLL_SECONDS)
        if self._close():
            return False
        signal.signal(signal.SIGTERM, previous)
        if signals or told_to_stop.is_set():  # Its peers may have begun the job, and must see it stop.
            signal.raise_signal(signal.SIGTERM)
        return True

    def _close(self) -> bool:
        try:
            self.marker.unlink()
        except FileNotFoundError:
            return False
        return True
