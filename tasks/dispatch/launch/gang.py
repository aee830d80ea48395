"""A gang is the processes that do a job together, one on each host. The first to fail stops the rest."""

import contextlib
import functools
import queue
import signal
import time
from collections import deque
from collections.abc import Sequence
from typing import Protocol

from tasks.dispatch.launch.connection import on_all
from tasks.dispatch.launch.restarts import FurthestProgress
from tasks.dispatch.launch.tokens import with_secrets_hint
from tpu_engine.errors import HostFailure, PodtuneError, Stopped, StopReason, for_exit_code
from tpu_engine.protocol.events import (
    ErrorEvent,
    Event,
    ExitEvent,
    JoinedEvent,
    LogEvent,
    NoticeEvent,
    OnEvent,
    OutputEvent,
    ProgressEvent,
    ResultEvent,
    StageResult,
    StepEvent,
)
from tpu_engine.protocol.job import Job
from tpu_engine.recipe.compute import Compute
from tpu_engine.recipe.credentials import redacted

EXIT_SECONDS = 10  # This is how long to wait for word that a killed process is gone.
WAITING_FOR_SAVE = "Stopping: waiting for the job to save its work."


class Rank(Protocol):
    """A rank is one process of a gang."""

    name: str
    is_out_of_reach: bool
    """If true, the connection to the process is being made again, so its silence says nothing."""

    def start(self, report: OnEvent) -> None:
        """Report the process's events from another thread. The last one is its exit."""

    def deliver(self, job: Job) -> bool:
        """Give the process the next job, and say whether it was still waiting for one."""

    def stop(self) -> None:
        """Ask the process to save and leave."""

    def kill(self) -> None:
        """End the process at once."""

    def close(self) -> None:
        """Let go of the process. A child ends, and one on a host is left to whoever holds the lease."""


class Gang:
    """A gang follows its ranks, and merges their events into one stream and one result or error.

    After a job that succeeded, the ranks wait for another until `close`. A gang with no ranks takes no job.
    """

    def __init__(self, ranks: Sequence[Rank]) -> None:
        self.ranks = ranks
        self.inbox: queue.SimpleQueue[tuple[Rank, Event]] = queue.SimpleQueue()
        self.running: list[Rank] = []  # These have started, and have not exited.
        self.working: set[Rank] = set()  # These have not yet given the current job's result.
        self.stage = ""
        self.compute = Compute()
        self.on_event: OnEvent = lambda event: None
        self.furthest = FurthestProgress()
        self.leader: Rank | None = None
        self.result: StageResult | None = None
        self.errors: dict[Rank, ErrorEvent] = {}
        self.failures: list[tuple[Rank, ExitEvent]] = []
        self.last_lines: dict[Rank, deque[str]] = {rank: deque(maxlen=5) for rank in ranks}

    def run(self, job: Job, on_event: OnEvent, furthest: FurthestProgress | None = None) -> StageResult:
        """Follow the job that the ranks were given to its result. If the caller is interrupted, the job saves first."""
        max_silence = job.recipe.compute.max_silence
        self.stage = job.stage
        self.compute = job.recipe.compute
        self.on_event = on_event
        self.furthest = furthest or FurthestProgress()
        self.working = set(self.ranks)
        self.result = None
        try:
            self._start()
            while self.working and not self.failures:
                self._receive_or_give_up(max_silence)
        except queue.Empty:
            raise HostFailure(f"the job has said nothing for {max_silence:.0f} s (compute.max_silence)") from None
        except BaseException:
            self._save_and_stop(max_silence)
            raise
        finally:
            if self.working or self.failures:
                self._kill()
        if self.failures:
            raise self._known_cause() or self._crash()
        if self.result is None:
            raise HostFailure("the job ended without a result")
        return self.result

    def deliver(self, job: Job) -> bool:
        """Give every rank the next job, and say whether all of them took it. If not, the gang is closed."""
        if self.running and all(on_all(self.ranks, lambda rank: rank.deliver(job))):
            return True
        self.close()
        return False

    def close(self) -> None:
        """Let go of the ranks, which get no more jobs."""
        self.running = []
        for rank in self.ranks:
            rank.close()

    def _start(self) -> None:
        for rank in self.ranks:
            if rank not in self.running:
                self.running.append(rank)
                rank.start(functools.partial(self._post, rank))

    def _post(self, rank: Rank, event: Event) -> None:
        self.inbox.put((rank, event))

    def _save_and_stop(self, max_silence: float) -> None:
        """Wait for the save however long it takes, unless it fails or falls silent, or Ctrl-C comes again."""
        self.on_event = functools.partial(show_if_possible, self.on_event)
        for rank in self.running:
            rank.stop()
        self.on_event(LogEvent(message=WAITING_FOR_SAVE))
        while self.running and all(ending.code == Stopped.exit_code for _, ending in self.failures):
            try:
                self._receive_or_give_up(max_silence)
            except queue.Empty:
                self._warn_unsaved(f"the job has said nothing for {max_silence:.0f} s (compute.max_silence)")
                return
            except KeyboardInterrupt:
                self._warn_unsaved("it was cut short")
                return
            except BaseException as error:
                # Prefect raises SIGTERM, and `timeout` sends it twice. A sender that cannot wait sends SIGKILL.
                if getattr(error, "signal", None) != signal.SIGTERM:
                    raise
        if self.failures:
            outcome = self._known_cause() or self._crash()
            if isinstance(outcome, Stopped):
                self.on_event(LogEvent(message=str(outcome)))
            else:
                self._warn_unsaved(str(outcome))

    def _warn_unsaved(self, cause: str) -> None:
        message = f"The save did not end, so the run will resume from its last whole checkpoint: {cause}"
        self.on_event(LogEvent(level="warning", message=message))

    def _kill(self) -> None:
        with contextlib.closing(self), contextlib.suppress(queue.Empty):
            for rank in self.running:
                rank.kill()
            deadline = time.monotonic() + EXIT_SECONDS
            while self.running:
                self._receive(max(deadline - time.monotonic(), 0))

    def _receive_or_give_up(self, max_silence: float) -> None:
        try:
            self._receive(max_silence)
        except queue.Empty:
            if not any(rank.is_out_of_reach for rank in self.running):
                raise

    def _receive(self, timeout: float) -> None:
        rank, event = self.inbox.get(timeout=timeout)
        if not isinstance(event, JoinedEvent | StepEvent | ProgressEvent | ResultEvent):
            event = event.model_copy(update={"message": redacted(event.message, self.compute.secrets)})
        if isinstance(event, StepEvent | ProgressEvent):
            self.furthest.note(rank.name, event)
        match event:
            case ExitEvent():
                self.running.remove(rank)
                if event.code != 0 or rank in self.working:
                    self.failures.append((rank, event))
            case ErrorEvent():
                message = with_secrets_hint(event.message, self.compute)
                self.errors[rank] = event.model_copy(update={"message": message})
            case JoinedEvent(leader=True):
                self.leader = rank
            case ResultEvent() if event.stage == self.stage:  # A flow that took the run over may have sent other jobs.
                self.working.discard(rank)
                if rank is self.leader:
                    self.result = event.result
            case OutputEvent():
                self.last_lines[rank].append(event.message)
                if not self._known_cause():  # After one, the others' tracebacks are its echoes, and would bury it.
                    self.on_event(OutputEvent(message=event.message, host=rank.name))
            case NoticeEvent():
                self.on_event(LogEvent(level=event.level, message=f"{rank.name}: {event.message}"))
            case LogEvent() | StepEvent() | ProgressEvent() if rank is self.leader:
                self.on_event(event)

    def _known_cause(self) -> PodtuneError | None:
        """Return the error that a rank reported for good, which explains the crashes that followed it on the others."""
        # Only the host whose clock ran out first knows of the time limit, and that must not pass for a preemption.
        errors = sorted(self.errors.items(), key=lambda item: item[1].stop_reason is not StopReason.TIME_LIMIT)
        for rank, error in errors:
            if error.exit_code is None:
                continue
            is_only_here = len(self.ranks) > 1 and len(self.errors) == 1
            message = f"{rank.name}: {error.message}" if is_only_here else error.message
            if error.stop_reason:
                return Stopped(message, error.stop_reason)
            return for_exit_code(error.exit_code)(message)
        return None

    def _crash(self) -> Stopped | HostFailure:
        """Make an error of the ranks' exits, when none of them knew why it failed."""
        for rank, ending in self.failures:
            if ending.code in (-signal.SIGTERM, -signal.SIGINT):
                return Stopped(f"{rank.name} was told to stop; running it again carries on")
        first, *rest = self.failures
        not_by_us = [(rank, ending) for rank, ending in rest if ending.code != -signal.SIGKILL or ending.frozen]
        return HostFailure("\n".join(self._explain(rank, ending) for rank, ending in [first, *not_by_us[:2]]))

    def _explain(self, rank: Rank, ending: ExitEvent) -> str:
        if rank in self.errors:
            return f"{rank.name}: {self.errors[rank].message}"
        if ending.frozen:
            return f"{rank.name} froze"
        if ending.code is None:
            return f"{rank.name} was lost: {ending.message}"
        if ending.code == -signal.SIGKILL:
            return f"{rank.name} was killed, as the kernel does when the host's memory runs out"
        return "\n".join([f"{rank.name} exited with code {ending.code}", *self.last_lines[rank]])


def show_if_possible(on_event: OnEvent, event: Event) -> None:
    """Ctrl-C also ends the `tee` that a command's output goes to, and that must not cost the checkpoint."""
    with contextlib.suppress(Exception, SystemExit):  # Rich exits on a broken pipe.
        on_event(event)
