"""The processes of one job, one a host. They succeed together, and the first to fail stops the rest."""

import contextlib
import queue
import signal
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tasks.dispatch.tokens import redacted
from tpu_engine.errors import HostFailure, Stopped, for_exit_code

Event = dict[str, Any]
OnEvent = Callable[[Event], None]
KILL_SECONDS = 10  # How long to wait for word that a killed process is gone.


def log(message: str, level: str = "info") -> Event:
    return {"event": "log", "level": level, "message": message}


class Rank(Protocol):
    name: str

    def start(self, report: OnEvent) -> None:
        """Report the process's events from another thread. The last one is `exit`."""

    def stop(self) -> None:
        """Ask it to save and leave."""

    def kill(self) -> None: ...


class Gang:
    def __init__(self, ranks: Sequence[Rank], on_event: OnEvent) -> None:
        self.ranks, self.on_event = ranks, on_event
        self.inbox: queue.SimpleQueue[tuple[Rank, Event]] = queue.SimpleQueue()
        self.running: list[Rank] = []
        self.leader: Rank | None = None
        self.result: Event | None = None
        self.errors: dict[Rank, Event] = {}
        self.failures: list[tuple[Rank, Event]] = []
        self.last_lines: dict[Rank, deque[str]] = {rank: deque(maxlen=5) for rank in ranks}

    def run(self, max_silence: float, patience: float) -> Event:
        """The job's result. If the caller is interrupted, the job has `patience` seconds to save."""
        try:
            for rank in self.ranks:
                self.running.append(rank)
                rank.start(lambda event, rank=rank: self.inbox.put((rank, event)))  # type: ignore[misc]
            while self.running and not self.failures:
                self._take(max_silence)
        except queue.Empty:
            raise HostFailure(f"the job has said nothing for {max_silence:.0f} s (compute.max_silence)") from None
        except BaseException:
            self._end(lambda rank: rank.stop(), patience)
            raise
        finally:
            self._end(lambda rank: rank.kill(), KILL_SECONDS)
        return self._verdict()

    def _end(self, ask: Callable[[Rank], None], seconds: float) -> None:
        for rank in self.running:
            ask(rank)
        deadline = time.monotonic() + seconds
        with contextlib.suppress(queue.Empty):
            while self.running:
                self._take(max(deadline - time.monotonic(), 0))

    def _take(self, timeout: float) -> None:
        rank, event = self.inbox.get(timeout=timeout)
        if "message" in event:
            event["message"] = redacted(str(event["message"]))
        match event["event"]:
            case "exit":
                self.running.remove(rank)
                if event["code"] != 0:
                    self.failures.append((rank, event))
            case "error":
                self.errors[rank] = event
            case "joined":
                self.leader = rank if event["leader"] else self.leader
            case "result":
                self.result = event["result"] if rank is self.leader else self.result
            case "output":
                self.last_lines[rank].append(event["message"])
                # Once a cause is known, the others' tracebacks are its echoes, and would bury it.
                if not any(error["exit_code"] for error in self.errors.values()):
                    self.on_event({**event, "host": rank.name})
            case "notice":  # From the launcher, about any host.
                self.on_event(log(f"{rank.name}: {event['message']}", event["level"]))
            case _ if rank is self.leader:
                self.on_event(event)

    def _verdict(self) -> Event:
        if not self.failures and self.result is not None:
            return self.result
        if not self.failures:
            raise HostFailure("the job ended without a result")
        # A known cause on any host explains the crashes that followed it on the others.
        # Only the host whose clock ran out first says "time limit", and that must not pass for a preemption.
        for rank, error in sorted(self.errors.items(), key=lambda item: "time limit" not in item[1]["message"]):
            if error["exit_code"]:
                where = f"{rank.name}: " if len(self.ranks) > 1 and len(self.errors) == 1 else ""
                raise for_exit_code(error["exit_code"])(where + error["message"])
        for rank, ending in self.failures:
            if ending["code"] in (-signal.SIGTERM, -signal.SIGINT):
                raise Stopped(f"{rank.name} was told to stop; the same command carries on")
        first, *rest = self.failures
        own = [(rank, ending) for rank, ending in rest if ending["code"] != -signal.SIGKILL or ending.get("frozen")]
        raise HostFailure("\n".join(self._explain(*failure) for failure in [first, *own[:2]]))

    def _explain(self, rank: Rank, ending: Event) -> str:
        if rank in self.errors:
            return f"{rank.name}: {self.errors[rank]['message']}"
        if ending.get("frozen"):
            return f"{rank.name} froze"
        if ending["code"] is None:
            return f"{rank.name} was lost: {ending['message']}"
        if ending["code"] == -signal.SIGKILL:
            return f"{rank.name} was killed, as the kernel does when the host's memory runs out"
        return "\n".join([f"{rank.name} exited with code {ending['code']}", *self.last_lines[rank]])
