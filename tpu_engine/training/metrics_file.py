"""A run's metrics.jsonl is written from a thread of its own, so that training never waits for the store."""

import json
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from tpu_engine.protocol.events import LogEvent, emit
from tpu_engine.storage import runs, store

UPLOAD_EVERY_SECONDS = 30
LEAST_SECONDS_BETWEEN_UPLOADS = 1.0  # Cloud Storage allows one write a second to an object.


class MetricsFile:
    """The file may lag behind training. So each checkpoint carries the `unwritten` lines, and a resume puts them in."""

    def __init__(self, run_dir: str, resumed_at: int, carried: Sequence[str]) -> None:
        self.path = store.join(run_dir, "metrics.jsonl")
        self.lines = lines_up_to(resumed_at, run_dir, carried)
        self.written = len(self.lines) - len(carried)  # So many are in the store for certain.
        self.is_clean = False  # It is clean if it holds those lines, and nothing else.
        self.has_warned = False
        self.changed = threading.Event()
        self.closing = threading.Event()
        self.thread = ThreadPoolExecutor(1, "metrics")
        self.writing = self.thread.submit(self._write_until_closed)

    def append(self, row: runs.MetricsRow) -> None:
        self.lines.append(_line(row))
        self.changed.set()

    def unwritten(self) -> list[str]:
        return self.lines[self.written :]

    def close(self) -> None:
        """Wait until every line is written, and raise if the last try fails."""
        self.closing.set()
        self.changed.set()
        self.thread.shutdown()
        self.writing.result()

    def _write_until_closed(self) -> None:
        while not self.closing.is_set():
            self.changed.clear()
            self._try_to_write()
            if not store.is_local(self.path):
                time.sleep(LEAST_SECONDS_BETWEEN_UPLOADS)
                self.closing.wait(UPLOAD_EVERY_SECONDS - LEAST_SECONDS_BETWEEN_UPLOADS)
            if not self.closing.is_set():
                self.changed.wait()
        self._write()

    def _try_to_write(self) -> None:
        try:
            self._write()
        except Exception as error:
            if not self.has_warned:
                self.has_warned = True
                message = f"{self.path} could not be written, and will be tried again: {error}"
                emit(LogEvent(level="warning", message=message[:1000]))

    def _write(self) -> None:
        count = len(self.lines)
        if self.is_clean and count == self.written:
            return
        can_append = self.is_clean and store.is_local(self.path)
        self.is_clean = False  # A write that fails may leave half a line.
        if can_append:
            with open(self.path, "a") as file:
                file.writelines(self.lines[self.written : count])
        else:
            store.write_bytes(self.path, "".join(self.lines[:count]).encode())
        self.written = count
        self.is_clean = True


def lines_up_to(step: int, run_dir: str, carried: Sequence[str]) -> list[str]:
    """Return the file's lines, and then the checkpoint's. Steps after the checkpoint are about to run again."""
    last_from_file = json.loads(carried[0])["step"] - 1 if carried else step
    return [_line(row) for row in runs.read_metrics(run_dir) if row["step"] <= last_from_file] + list(carried)


def _line(row: runs.MetricsRow) -> str:
    return json.dumps(row) + "\n"
