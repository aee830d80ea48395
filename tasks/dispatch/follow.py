"""A job's process on a host, seen through its log. A dropped connection is taken up again where it broke."""

import contextlib
import subprocess
import threading
import time
from collections.abc import Iterator
from typing import IO

from tasks.dispatch.agents import Agent
from tpu_engine.protocol.events import Event, ExitEvent, NoticeEvent, OnEvent, parse_event
from tpu_engine.worker.agent_messages import ANSWER_MARK, FollowAnswer, FollowMode, FollowRequest

RECONNECT_PAUSES = (0, 1, 2, 4)
QUIET_SECONDS = 30  # A connection that lasted this long did not fail: the job had nothing to say.


class RemoteRank:
    """One process of a job, on a host."""

    def __init__(self, agent: Agent, attempt: str, mode: FollowMode = FollowMode.RUN) -> None:
        self.agent = agent
        self.attempt = attempt
        self.mode = mode
        self.name = agent.host.name
        self.offset = 0
        self.changed = threading.Event()
        self.is_closed = False

    def start(self, report: OnEvent) -> None:
        def relay() -> None:
            for event in self.events():
                report(event)

        threading.Thread(target=relay, daemon=True).start()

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
        """The job's events from its first, until its exit or the loss of its host."""
        failures = 0
        problem = ""
        while failures < len(RECONNECT_PAUSES) and not self.is_closed:
            time.sleep(RECONNECT_PAUSES[failures])
            failures += 1
            began = time.monotonic()
            for line in self._lines():
                if ANSWER_MARK not in line or not line.endswith("\n"):
                    problem = line.strip() or problem
                    continue
                answer = FollowAnswer.model_validate_json(line.partition(ANSWER_MARK)[2])
                if answer.exit:
                    yield answer.exit
                if answer.line is None:
                    return
                failures = 0
                self.offset = answer.offset
                yield parse_event(answer.line)
            if time.monotonic() - began > QUIET_SECONDS:
                failures = 0
            if failures == 0:
                yield NoticeEvent(level="warning", message="the connection dropped; reconnecting")
        yield ExitEvent(code=None, message=problem)

    def _lines(self) -> Iterator[str]:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with self.agent.host.connect(self.agent.command(FollowRequest.verb), **pipes) as ssh:
            assert ssh.stdin and ssh.stdout
            threading.Thread(target=self._send_heartbeats, args=(ssh.stdin,), daemon=True).start()
            for line in ssh.stdout:
                yield line.decode(errors="replace")

    def _send_heartbeats(self, stdin: IO[bytes]) -> None:
        """Send the request, and then the mode every second. That feeds the watchdog, and survives a reconnection."""
        line = FollowRequest(attempt=self.attempt, offset=self.offset, mode=self.mode).model_dump_json()
        with contextlib.suppress(OSError, ValueError), stdin:
            while not self.is_closed:
                stdin.write(line.encode() + b"\n")
                stdin.flush()
                self.changed.wait(1)
                self.changed.clear()
                line = self.mode
