"""A meter counts the chip-hours that a lease holds.

Each unbroken span of time is one file in the run's `usage` folder, which is written again while the span lasts. So the
count survives a killed flow, and no flow has to add to another's figure.
"""

import contextlib
import threading
import time
import uuid
from collections.abc import Sequence

from pydantic import BaseModel, Field

from tasks.dispatch.leases import locks
from tasks.reporting.cost import Cost
from tasks.reporting.warnings import warn
from tpu_engine.storage import store

FORMAT = 1
FOLDER = "usage"


class Span(BaseModel):
    """Some chips were held from `began` until `ended`, both in seconds since the epoch."""

    format: int = FORMAT
    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    folders: list[str]  # It counts for each of these: a run, its sweep, or both.
    chips: int
    price: float | None
    began: float
    ended: float
    unattended_seconds: float  # The hosts are held for this long after their flow dies. It is 0 once they are let go.

    @property
    def chip_hours(self) -> float:
        return self.chips * max(self.ended - self.began, 0) / 3600

    def save(self) -> None:
        for folder in self.folders:
            store.write_json(store.join(folder, FOLDER, f"{self.id}.json"), self.model_dump())


class Meter:
    """A target starts its meter when it has hosts, and stops it while it waits for some."""

    def __init__(self, price: float | None, unattended_seconds: float) -> None:
        self.price = price
        self.unattended_seconds = unattended_seconds
        self.folders: list[str] = []
        self.spans: list[Span] = []  # While the meter runs, the last is open.
        self.renewal: locks.Renewal | None = None
        self.saving = threading.Lock()

    def start(self, chips: int) -> None:
        """Count this many chips from now on, unless the meter is running already."""
        if self.renewal or not chips:
            return
        now = time.time()
        span = Span(
            folders=self.folders,
            chips=chips,
            price=self.price,
            began=now,
            ended=now,
            unattended_seconds=self.unattended_seconds,
        )
        self.spans.append(span)
        self.renewal = locks.Renewal(self.save, _warn_uncounted, locks.RENEW_SECONDS)
        self.save()

    def stop(self) -> None:
        if self.renewal:
            self.renewal.stop()
            self.spans[-1].unattended_seconds = 0
            self.save()
            self.renewal = None

    def charge(self, folders: Sequence[str]) -> None:
        """Count for these folders from now on."""
        chips = self.spans[-1].chips if self.renewal else 0
        self.stop()
        self.folders = list(folders)
        self.start(chips)

    def save(self) -> bool:
        """Bring the open span up to date, and say whether there is one. A failure to do so must not end the run."""
        if not self.renewal:
            return False
        span = self.spans[-1]
        with self.saving:
            span.ended = time.time()
            try:
                span.save()
            except Exception as error:
                _warn_uncounted(error)
        return True

    def cost(self) -> Cost:
        """Return what this meter alone has counted."""
        return _cost_of(self.spans, self.price)


def stored_cost(folder: str, price: float | None) -> Cost:
    """Return what all the flows of a run or a sweep have leased. `price` is for the hours that had none."""
    return _cost_of(_stored_spans(folder), price)


def close_abandoned(folder: str) -> None:
    """Count the time for which a dead flow's hosts went on without it. The caller has the folder's lock."""
    for span in _stored_spans(folder):
        if span.unattended_seconds:
            span.ended = min(time.time(), span.ended + span.unattended_seconds)
            span.unattended_seconds = 0
            span.save()


def move_spans(folder: str, to_folder: str) -> None:
    """Count a folder's finished spans for another folder in its place."""
    for span in _stored_spans(folder):
        span.model_copy(update={"folders": [to_folder]}).save()
        store.remove(store.join(folder, FOLDER, f"{span.id}.json"))


def _stored_spans(folder: str) -> list[Span]:
    spans = []
    for name in store.files(store.join(folder, FOLDER)):
        if not name.endswith(".json"):
            continue
        try:
            with contextlib.suppress(FileNotFoundError):  # The run has been pruned meanwhile.
                spans.append(store.read_stored(store.join(folder, FOLDER, name), Span, FORMAT))
        except store.DamagedFile as error:
            warn(f"{error}, so its chip-hours are not counted.")
    return spans


def _cost_of(spans: Sequence[Span], price: float | None) -> Cost:
    cost = Cost(chip_hours=sum((span.chip_hours for span in spans), 0.0))
    if price or (spans and all(span.price for span in spans)):
        cost["dollars"] = sum((span.chip_hours * (span.price or price or 0) for span in spans), 0.0)
    return cost


def _warn_uncounted(error: Exception) -> None:
    warn(f"The chip-hours may be counted too low, since a write to the store failed ({type(error).__name__}).")
