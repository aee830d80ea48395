"""Reports to a service are sent in the background, so that an outage can neither fail nor stall the work."""

import contextvars
import functools
import threading
import time
from collections import deque
from collections.abc import Callable


class Outbox:
    """An outbox makes calls one after another on a thread that does not keep the process alive."""

    def __init__(self, patience: float) -> None:
        self.patience = patience  # One call may take this many seconds.
        self.changed = threading.Condition()
        self.calls: deque[Callable[[], object]] = deque()  # The first is being made.
        self.call_began = 0.0
        self.failure: Exception | None = None

    @property
    def is_idle(self) -> bool:
        return not self.calls

    def send(self, call: Callable[[], object]) -> None:
        """Queue a call, to be made with the caller's context variables."""
        with self.changed:
            self.calls.append(functools.partial(contextvars.copy_context().run, call))
            if len(self.calls) == 1:
                self.call_began = time.monotonic()
                threading.Thread(target=self._work, daemon=True).start()

    def flush(self) -> bool:
        """Wait until all calls are made and return True, or return False once one has taken longer than `patience`."""
        with self.changed:
            while self.calls and self._seconds_left() > 0:
                self.changed.wait(self._seconds_left())
            return self.is_idle

    def take_problem(self) -> str | None:
        """Say why a report is overdue, or was lost since this was last asked."""
        with self.changed:
            failure = self.failure
            self.failure = None
            if self.calls and self._seconds_left() <= 0:
                return f"no answer in {self.patience:.0f} s"
            return f"{type(failure).__name__}: {failure}" if failure else None

    def _seconds_left(self) -> float:
        return self.call_began + self.patience - time.monotonic()

    def _work(self) -> None:
        while True:
            try:
                self.calls[0]()
            except Exception as error:
                self.failure = self.failure or error
            with self.changed:
                self.calls.popleft()
                self.call_began = time.monotonic()
                self.changed.notify_all()
                if not self.calls:
                    return
