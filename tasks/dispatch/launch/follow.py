"""The orchestrator follows a host's process through its log. A dropped connection is taken up again where it broke."""

import contextlib
import itertools
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

from tasks.dispatch.launch.agents import Agent
from tasks.dispatch.launch.connection import SSH_FAILED
from tpu_engine.errors import HostFailure
from tpu_engine.protocol.events import Event, ExitEvent, NoticeEvent, OnEvent, parse_event
from tpu_engine.protocol.job import Job
from tpu_engine.worker.messages import ANSWER_MARK, DeliverRequest, FollowAnswer, FollowMode, FollowRequest

RECONNECT_PAUSES = (0, 1, 2, 4, 8)  # The last is repeated.
REACHED = "@reached"  # The host's shell says it first, which tells a failure of the agent from one of the network.
MOST_AGENT_FAILURES = 4
QUIET_SECONDS = 30  # A connection that lasted this long did not fail: the job had nothing to say.


@dataclass
class _Visit:
    """A visit records how one connection went."""

    has_reached: bool = False
    has_dropped: bool = False  # ssh ended it, not the agent.
    is_over: bool = False  # The agent has said all that there is.
    problem: str = ""


class RemoteRank:
    """A remote rank is one of a gang's processes, on a host.

    A host that cannot be reached may well be working. It counts as lost after `patience` seconds, or once `is_gone`.
    """

    def __init__(
        self,
        agent: Agent,
        attempt: str,
        mode: FollowMode = FollowMode.RUN,
        patience: float = 10,
        is_gone: Callable[[], bool] = lambda: False,
        offset: int = 0,
    ) -> None:
        self.agent = agent
        self.attempt = attempt
        self.mode = mode
        self.patience = patience
        self.is_gone = is_gone
        self.is_out_of_reach = False
        self.name = agent.host.name
        self.offset = offset
        self.changed = threading.Event()
        self.is_closed = False

    def start(self, report: OnEvent) -> None:
        def relay() -> None:
            for event in self.events():
                report(event)

        threading.Thread(target=relay, daemon=True).start()

    def deliver(self, job: Job) -> bool:
        try:
            return self.agent.deliver(DeliverRequest(job=job.id, attempt=self.attempt, spec=job.model_dump_json()))
        except HostFailure:  # The host was lost while its process waited.
            return False

    def stop(self) -> None:
        self.mode = FollowMode.STOP
        self.changed.set()

    def kill(self) -> None:
        self.mode = FollowMode.KILL
        self.changed.set()

    def close(self) -> None:
        """End the connection, and leave the job as it is."""
        self.is_closed = True
        self.changed.set()

    def events(self) -> Iterator[Event]:
        """Yield the log's events from `offset`, until the process exits or its host is lost."""
        pauses = _pauses()
        agent_failures = 0
        last_contact = time.monotonic()
        while not self.is_closed:
            time.sleep(next(pauses))
            began = time.monotonic()
            offset = self.offset
            visit = _Visit()
            yield from self._visit(visit)
            if visit.is_over:
                return
            if visit.has_reached:
                last_contact = time.monotonic()
                has_worked = self.offset > offset or last_contact - began > QUIET_SECONDS
                if has_worked:
                    pauses = _pauses()
                    agent_failures = 0
                    yield NoticeEvent(level="warning", message="the connection dropped; reconnecting")
                elif not visit.has_dropped:
                    agent_failures += 1
                is_lost = agent_failures == MOST_AGENT_FAILURES
            else:
                if not self.is_out_of_reach:
                    message = f"out of reach; trying for up to {self.patience:.0f} s, while the job carries on"
                    yield NoticeEvent(level="info", message=message)
                self.is_out_of_reach = True
                is_lost = time.monotonic() - last_contact > self.patience or self.is_gone()
            if is_lost:
                yield ExitEvent(code=None, message=visit.problem)
                return

    def _visit(self, visit: _Visit) -> Iterator[Event]:
        """Yield the events that come over one connection."""
        for line in self._lines(visit):
            if line.strip().endswith(REACHED):
                visit.has_reached = True
                if self.is_out_of_reach:
                    yield NoticeEvent(level="info", message="reached again")
                    self.is_out_of_reach = False
                continue
            if ANSWER_MARK not in line or not line.endswith("\n"):
                visit.problem = line.strip() or visit.problem
                continue
            answer = FollowAnswer.from_json(line.partition(ANSWER_MARK)[2])
            if answer.exit_code is not None:
                yield ExitEvent(code=answer.exit_code, frozen=answer.frozen)
            if answer.line is None:
                visit.is_over = True
                return
            self.offset = answer.offset
            yield parse_event(answer.line)

    def _lines(self, visit: _Visit) -> Iterator[str]:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with self.agent.host.connect(f"echo {REACHED}; {self.agent.command(FollowRequest.verb)}", **pipes) as ssh:
            assert ssh.stdin and ssh.stdout
            threading.Thread(target=self._send_heartbeats, args=(ssh.stdin,), daemon=True).start()
            for line in ssh.stdout:
                yield line.decode(errors="replace")
            visit.has_dropped = ssh.wait() == SSH_FAILED

    def _send_heartbeats(self, stdin: IO[bytes]) -> None:
        """Send the request, and then the mode every second. That feeds the watchdog, and survives a reconnection."""
        line = FollowRequest(attempt=self.attempt, offset=self.offset, mode=self.mode).to_json()
        with contextlib.suppress(OSError, ValueError), stdin:
            while not self.is_closed:
                stdin.write(line.encode() + b"\n")
                stdin.flush()
                self.changed.wait(1)
                self.changed.clear()
                line = self.mode


def _pauses() -> Iterator[int]:
    return itertools.chain(RECONNECT_PAUSES, itertools.repeat(RECONNECT_PAUSES[-1]))
