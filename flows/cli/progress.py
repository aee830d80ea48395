"""Progress is shown as bars on a terminal. A log file cannot be redrawn, so it gets a short line now and then."""

import threading
import time
from dataclasses import dataclass
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from tpu_engine.errors import printable
from tpu_engine.protocol.events import ProgressEvent, StepEvent

TRAINING = "training"
SECONDS_BETWEEN_LINES = 10


class Display(Protocol):
    """A display shows the progress of training and of other work."""

    def show_step(self, event: StepEvent) -> None: ...

    def show_work(self, event: ProgressEvent) -> None: ...

    def close(self) -> None: ...


class Bars:
    """Training has a bar, and so has each other piece of work while it lasts. Several threads may update them."""

    def __init__(self, screen: Console) -> None:
        self.display = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[note]}", markup=False),
            console=screen,
            speed_estimate_period=600,
        )
        self.shown: dict[str, TaskID] = {}
        self.lock = threading.Lock()

    def show_step(self, event: StepEvent) -> None:
        note = event.figures_in_words()
        with self.lock:
            self._update(TRAINING, f"step {event.step}/{event.steps}", event.step, event.steps, note)
            if event.step == event.steps:
                self.display.stop()  # This leaves the full bar on the screen.
                self._remove(TRAINING)

    def show_work(self, event: ProgressEvent) -> None:
        with self.lock:
            if event.done < event.total:
                note = f"{event.done / event.total:.0%}"
                self._update(event.work, printable(event.work), event.done, event.total, note)
            elif event.work in self.shown:
                self._remove(event.work)

    def close(self) -> None:
        self.display.stop()

    def _update(self, key: str, label: str, done: int, total: int, note: str) -> None:
        if key not in self.shown:
            self.shown[key] = self.display.add_task(label, total=total, completed=done, note=note)
        self.display.update(self.shown[key], description=label, total=total, completed=done, note=note)
        self.display.start()

    def _remove(self, key: str) -> None:
        self.display.remove_task(self.shown.pop(key))
        if not self.shown:
            self.display.stop()


@dataclass
class _Pace:
    """A pace is counted from the first report, which leaves out compilation and what an earlier try did."""

    began: float
    done_at_first: int
    shown_at: float


class ProgressLines:
    """This display prints a line every few seconds, with the time that is left."""

    def __init__(self, screen: Console) -> None:
        self.screen = screen
        self.paces: dict[str, _Pace] = {}

    def show_step(self, event: StepEvent) -> None:
        """Print a training step if a line is due. The first and the last step are always shown."""
        is_first = TRAINING not in self.paces
        if self._is_due(TRAINING, event.step) or is_first or event.step == event.steps:
            line = f"step {event.step}/{event.steps}: {event.figures_in_words()}"
            self._show(TRAINING, line, event.step, event.steps)

    def show_work(self, event: ProgressEvent) -> None:
        """Print the progress of other work if a line is due. Work that is over within seconds is not mentioned."""
        if self._is_due(event.work, event.done):
            self._show(event.work, f"{printable(event.work)}: {event.done / event.total:.0%}", event.done, event.total)
        if event.done == event.total:
            self.paces.pop(event.work, None)

    def close(self) -> None:
        return

    def _is_due(self, key: str, done: int) -> bool:
        now = time.monotonic()
        if key not in self.paces or done < self.paces[key].done_at_first:
            self.paces[key] = _Pace(now, done, now)
        return now - self.paces[key].shown_at >= SECONDS_BETWEEN_LINES

    def _show(self, key: str, line: str, done: int, total: int) -> None:
        pace = self.paces[key]
        pace.shown_at = time.monotonic()
        if pace.done_at_first < done < total:
            seconds_each = (pace.shown_at - pace.began) / (done - pace.done_at_first)
            line += f", {_in_words(seconds_each * (total - done))} left"
        if done == total:
            del self.paces[key]
        self.screen.print(line, soft_wrap=True)


def progress_display(screen: Console, style: str = "auto") -> Display:
    if style == "bar" or (style == "auto" and screen.is_terminal):
        return Bars(screen)
    return ProgressLines(screen)


def _in_words(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{minutes} min" if minutes < 90 else f"{minutes // 60} h {minutes % 60} min"
