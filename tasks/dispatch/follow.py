"""A job's process on a host, seen through its log. A dropped connection is taken up again where it broke."""

import contextlib
import json
import subprocess
import threading
import time
from collections.abc import Iterator
from typing import IO

from tasks.dispatch.bootstrap import Agent
from tasks.dispatch.gang import Event, OnEvent
from tpu_engine.agent import ANSWER_MARK
from tpu_engine.job import parse_event

RECONNECT_PAUSES = (0, 1, 2, 4)


class RemoteRank:
    def __init__(self, agent: Agent, attempt: str, wish: str = "run") -> None:
        """With the wish `watch` or `read`, the host's watchdog does not take it for an orchestrator."""
        self.agent, self.attempt, self.wish = agent, attempt, wish
        self.name, self.offset = agent.host.name, 0
        self.wish_changed = threading.Event()
        self.is_wanted = True

    def start(self, report: OnEvent) -> None:
        def relay() -> None:
            for event in self.events():
                report(event)

        threading.Thread(target=relay, daemon=True).start()

    def stop(self) -> None:
        self.wish = "stop"
        self.wish_changed.set()

    def kill(self) -> None:
        self.wish = "kill"
        self.wish_changed.set()

    def hang_up(self) -> None:
        self.is_wanted = False
        self.wish_changed.set()

    def events(self) -> Iterator[Event]:
        failures, problem = 0, ""
        while failures < len(RECONNECT_PAUSES) and self.is_wanted:
            time.sleep(RECONNECT_PAUSES[failures])
            failures, began = failures + 1, time.monotonic()
            for line in self._lines():
                if ANSWER_MARK not in line or not line.endswith("\n"):
                    problem = line.strip() or problem
                elif "line" not in (answer := json.loads(line.partition(ANSWER_MARK)[2])):
                    yield answer
                    return
                else:
                    failures, self.offset = 0, answer["offset"]
                    yield parse_event(answer["line"])
            if time.monotonic() - began > 30:  # Too long for a failed try: the job was just quiet.
                failures = 0
            if failures == 0:
                yield {"event": "notice", "level": "warning", "message": "the connection dropped; reconnecting"}
        yield {"event": "exit", "code": None, "message": problem}

    def _lines(self) -> Iterator[str]:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with self.agent.host.connect(self.agent.command("follow"), **pipes) as ssh:
            assert ssh.stdin and ssh.stdout
            threading.Thread(target=self._speak, args=(ssh.stdin,), daemon=True).start()
            for line in ssh.stdout:
                yield line.decode(errors="replace")

    def _speak(self, stdin: IO[bytes]) -> None:
        """The request, and then the wish again and again: it feeds the watchdog, and survives a reconnection."""
        line = json.dumps({"attempt": self.attempt, "offset": self.offset, "wish": self.wish})
        with contextlib.suppress(OSError, ValueError), stdin:
            while self.is_wanted:
                stdin.write(line.encode() + b"\n")
                stdin.flush()
                self.wish_changed.wait(1)
                self.wish_changed.clear()
                line = self.wish
