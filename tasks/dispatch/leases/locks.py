"""These locks give one process the exclusive use of a folder in a store.

A file lock keeps out this machine's other processes; the kernel frees it when its last holder dies. On gs://, a claim
keeps out other machines: an object beside the folder, which is renewed while its holder lives.
"""

import contextlib
import contextvars
import fcntl
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from pydantic import BaseModel, ValidationError

from tpu_engine.protocol.events import LogEvent, OnEvent
from tpu_engine.storage import conditional, store

RENEW_SECONDS = 20
LIVE_SECONDS = 120  # A claim older than this has no process behind it.
POLL_SECONDS = 3


class Claim(BaseModel):
    """A claim says who has a folder, and when they last said so."""

    holder: str
    renewed: float

    @property
    def machine(self) -> str:
        return self.holder.partition(":")[0]

    def is_live_elsewhere(self, folder: str) -> bool:
        """Tell whether another machine has the folder. On this one, the file lock tells."""
        return self.holder != holder_name(folder) and time.time() - self.renewed < LIVE_SECONDS


class Renewal:
    """A thread calls `renew` until it is stopped, or `renew` returns False. After a failure it warns and goes on."""

    def __init__(self, renew: Callable[[], bool], on_failure: Callable[[Exception], None], seconds: float) -> None:
        self.renew = renew
        self.on_failure = on_failure
        self.seconds = seconds
        self.stopped = threading.Event()
        self.thread = threading.Thread(target=contextvars.copy_context().run, args=(self._repeat,), daemon=True)
        self.thread.start()

    def stop(self) -> None:
        self.stopped.set()
        self.thread.join(timeout=5)

    def _repeat(self) -> None:
        is_failing = False
        while not self.stopped.wait(self.seconds):
            try:
                if not self.renew():
                    return
                is_failing = False
            except Exception as error:
                if not is_failing:
                    with contextlib.suppress(Exception):  # A closed terminal must not end the renewals.
                        self.on_failure(error)
                is_failing = True


@contextlib.contextmanager
def exclusive(folder: str, on_event: OnEvent | None, on_lost: Callable[[], None] = lambda: None) -> Iterator[IO[str]]:
    """Keep every other podtune process, on any machine, from taking `folder` during the block.

    It waits for its turn, and tells `on_event` so; with None it raises BlockingIOError instead. It yields the locked
    file, for a child process to inherit. `on_lost` is called from another thread if this machine was silent for so
    long, asleep perhaps, that another took over.
    """
    with lock_folder(folder, on_event) as file:
        if store.is_local(folder):
            yield file
        else:
            with _claimed(folder, on_event, on_lost):
                yield file


def holder_name(folder: str) -> str:
    """Return this process's name in a claim. All processes that would take the same file lock have the same name."""
    return f"{socket.gethostname()}:{lock_path(folder)}"


def canonical(folder: str) -> str:
    """Return the one name of a folder, whatever links lead to it."""
    return os.path.realpath(folder) if store.is_local(folder) else folder.rstrip("/")


def claim_uri(folder: str) -> str:
    parent, _, name = canonical(folder).rpartition("/")
    return store.join(parent, f".{name}.claim")


def lock_path(folder: str) -> Path:
    if not store.is_local(folder):
        return store.cache_dir("locks") / store.digest(canonical(folder))
    path = Path(canonical(folder))
    return path.with_name(f".{path.name}.lock")  # The lock lies beside the folder, which a stage may empty.


def lock_folder(folder: str, on_event: OnEvent | None) -> IO[str]:
    """Lock a folder against this machine's other processes, until the returned file is closed."""
    return lock(lock_path(folder), f"Waiting for another podtune process that is working on {folder}", on_event)


def lock(path: Path, waiting: str, on_event: OnEvent | None) -> IO[str]:
    """Open and lock a file. If it is locked and there is no `on_event` to tell of a wait, raise BlockingIOError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("a")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if on_event is None:
            file.close()
            raise
        on_event(LogEvent(message=waiting))
        fcntl.flock(file, fcntl.LOCK_EX)
    return file


@contextlib.contextmanager
def _claimed(folder: str, on_event: OnEvent | None, on_lost: Callable[[], None]) -> Iterator[None]:
    def renew() -> bool:
        if (rival := _try_claim(folder)) is None:
            return True
        if on_event:
            on_event(LogEvent(level="warning", message=f"A podtune process on {rival.machine} has taken over {folder}"))
        on_lost()
        return False

    def warn(error: Exception) -> None:
        if on_event:
            on_event(LogEvent(level="warning", message=f"The claim on {folder} was not renewed: {error}"))

    rival = _try_claim(folder)
    if rival and on_event is None:
        raise BlockingIOError(f"a podtune process on {rival.machine} is working on {folder}")
    if rival and on_event:
        on_event(LogEvent(message=f"Waiting for the podtune process on {rival.machine} that is working on {folder}"))
        while _try_claim(folder):
            time.sleep(POLL_SECONDS)
    renewal = Renewal(renew, warn, RENEW_SECONDS)
    try:
        yield
    finally:
        renewal.stop()
        with contextlib.suppress(Exception):  # A claim that stays behind lapses.
            claim, generation = _read_claim(folder)
            if claim and claim.holder == holder_name(folder):
                conditional.remove(claim_uri(folder), generation)


def _try_claim(folder: str) -> Claim | None:
    """Take or renew the claim. If another machine has it, return theirs instead."""
    while True:
        claim, generation = _read_claim(folder)
        if claim and claim.is_live_elsewhere(folder):
            return claim
        ours = Claim(holder=holder_name(folder), renewed=time.time())
        with contextlib.suppress(conditional.Conflict):
            conditional.write(claim_uri(folder), ours.model_dump_json().encode(), generation)
            return None


def _read_claim(folder: str) -> tuple[Claim | None, int]:
    """Read a folder's claim and its generation. Holders write whole objects, so a damaged claim is nobody's."""
    found = conditional.read(claim_uri(folder))
    try:
        return Claim.model_validate_json(found.content or b""), found.generation
    except ValidationError:
        return None, found.generation
