"""The orchestrator's hands on a host: `python -P -m tpu_engine.agent VERB`, over ssh.

The request is one JSON line on stdin, so neither a user's text nor a token passes through a shell or argv. A job runs
under a detached supervisor and writes to a log, so it outlives any connection.
"""

import contextlib
import fcntl
import io
import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from importlib import metadata
from pathlib import Path
from typing import Any

from tpu_engine import chips, store
from tpu_engine.process import SAVE_SECONDS, JobProcess, jobs_folder

ANSWER_MARK = "@agent "  # Login scripts and gcloud print to stdout too.
RESERVED_SECONDS = 60  # Between its stages, a run keeps the host.
KEPT_JOBS = 20
Record = dict[str, Any]


def status() -> Record:
    """The newest job here: its `run`, `job` and `attempt`, and whether it is `running`, `stopping` or `reserved`."""
    current = _current()
    with (jobs_folder() / "host.lock").open("a") as lock:
        running = not _take(lock, fcntl.LOCK_SH)
    return {**current, "running": running, "reserved": _unheard_for() < RESERVED_SECONDS}


def start(job: str, attempt: str, run: str, spec: str, env: dict[str, str], orphan_timeout: float) -> Record:
    """Start a job unless the host is taken. Without a coordinator in `env`, this host becomes it."""
    with (jobs_folder() / "host.lock").open("a") as lock:
        if not _take(lock, fcntl.LOCK_EX):
            return {"started": False}
        _set_current({})  # The last job's number must not be signalled now that the lock is held again.
        if ":" not in (address := env["PODTUNE_COORDINATOR"]):
            address = address or os.environ["SSH_CONNECTION"].split()[2]  # Behind NAT, this is the inner address.
            with socket.create_server(("", 0)) as free:
                address = f"{f'[{address}]' if ':' in address else address}:{free.getsockname()[1]}"
        for old in sorted(jobs_folder().glob("*/"), key=os.path.getmtime)[:-KEPT_JOBS]:
            shutil.rmtree(old, ignore_errors=True)
        store.write_bytes(str(jobs_folder() / attempt / "job.json"), spec.encode())
        (jobs_folder() / "heard").touch()
        with _log(attempt).open("ab") as log:
            supervisor = subprocess.Popen(
                [sys.executable, "-P", "-m", "tpu_engine.agent", "supervise"],
                env={**os.environ, **env, "PODTUNE_COORDINATOR": address},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
        _set_current({"run": run, "job": job, "attempt": attempt, "pid": supervisor.pid})
        assert supervisor.stdin
        with supervisor.stdin as request:
            request.write(json.dumps({"attempt": attempt, "lock": lock.fileno(), "timeout": orphan_timeout}).encode())
    return {"started": True, "coordinator": address}


def supervise(attempt: str, lock: int, timeout: float) -> None:
    """Run the job to its end, and stop it if no orchestrator is heard from for `timeout` seconds."""

    def halt(*_: object) -> None:
        _set_current({**_current(), "stopping": True})
        process.stop()

    def watchdog() -> None:
        while _unheard_for() < timeout:
            time.sleep(1)
        print(f"No orchestrator for {timeout:.0f} s: saving and stopping.", flush=True)
        halt()
        time.sleep(SAVE_SECONDS)
        process.kill()

    process = JobProcess(str(jobs_folder() / attempt / "job.json"), os.environ, sys.stdout, [lock])
    signal.signal(signal.SIGTERM, halt)
    threading.Thread(target=watchdog, daemon=True).start()
    store.write_json(str(jobs_folder() / attempt / "exit.json"), process.wait())


def follow(attempt: str, offset: int, wish: str) -> None:
    """Send the log's lines from `offset` until the job ends.

    Each line on stdin renews the wish: `run`, `stop` or `kill` from an orchestrator, `watch` or `read` from a reader.
    """
    heard = time.monotonic()
    with _log(attempt).open("rb") as log:
        log.seek(offset)
        while time.monotonic() - heard < RESERVED_SECONDS:
            is_over = not ((now := status())["running"] and now.get("attempt") == attempt)
            while (line := log.readline()).endswith(b"\n"):
                _answer({"line": line.decode(errors="replace"), "offset": (offset := offset + len(line))})
            log.seek(offset)
            if is_over:
                ending = jobs_folder() / attempt / "exit.json"  # A supervisor that was killed leaves none.
                _answer(json.loads(ending.read_text()) if ending.exists() else {"event": "exit", "code": -9})
                return
            if wish == "read":
                _answer({"event": "end"})
                return
            if wish in ("stop", "kill"):
                _signal(now, wish)
            if select.select([0], [], [], 0.1)[0]:
                if not (wishes := os.read(0, 4096).decode().split()):
                    return
                heard, wish = time.monotonic(), wishes[-1]
                if wish != "watch":
                    (jobs_folder() / "heard").touch()


def stop(run: str | None, patience: float) -> Record:
    """End the job of `run` (None: of any run) and free the host. It has `patience` seconds to save."""
    current, deadline = status(), time.monotonic() + patience
    if "run" not in current or run not in (None, current["run"]):
        return {"stopped": None}
    while status()["running"] and _current().get("attempt") == current.get("attempt"):
        if time.monotonic() > deadline + 30:
            raise TimeoutError("the host's lock is still held")
        _signal(current, "stop" if time.monotonic() < deadline else "kill")
        time.sleep(0.1)
    if _current().get("run") == current.get("run"):
        (jobs_folder() / "heard").unlink(missing_ok=True)
    return {"stopped": current.get("job") if current["running"] else None}


def sees(uri: str) -> Record:
    """Whether this host can read a file that the orchestrator wrote, and write beside it."""
    try:
        store.write_bytes(probe := f"{uri}.{os.urandom(4).hex()}", store.read_bytes(uri))
        store.remove(probe)
    except Exception as error:
        is_final = isinstance(error, FileNotFoundError | PermissionError) or "Forbidden" in str(error)
        return {"problem": f"{type(error).__name__}: {error}", "final": is_final}
    return {"problem": None}


def tpu(evict: bool = False) -> Record:
    for pid in (holders := chips.holders()):
        if evict:
            os.kill(pid, signal.SIGKILL)
    return {"chips": chips.count(), "holders": ", ".join(holders.values())}


def versions(names: list[str]) -> Record:
    found = {re.sub(r"[-_.]+", "-", package.name.lower()): package.version for package in metadata.distributions()}
    return {name: found.get(name, "missing").partition("+")[0] for name in names}


def _signal(current: Record, wish: str) -> None:
    """While the host's lock is held, the supervisor's group has a member, so its number is nobody else's."""
    with contextlib.suppress(ProcessLookupError, KeyError):
        if wish == "kill":
            os.killpg(current["pid"], signal.SIGKILL)
        elif not _current().get("stopping"):
            os.kill(current["pid"], signal.SIGTERM)


def _take(lock: Any, mode: int) -> bool:
    try:
        fcntl.flock(lock, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _log(attempt: str) -> Path:
    return jobs_folder() / attempt / "log"


def _current() -> Record:
    path = jobs_folder() / "current.json"
    return json.loads(path.read_text()) if path.exists() else {}


def _set_current(record: Record) -> None:
    store.write_json(str(jobs_folder() / "current.json"), record)


def _unheard_for() -> float:
    try:
        return time.time() - (jobs_folder() / "heard").stat().st_mtime
    except FileNotFoundError:
        return float("inf")


def _answer(record: Record) -> None:
    print(ANSWER_MARK + json.dumps(record), flush=True)


if __name__ == "__main__":
    verbs: dict[str, Any] = {f.__name__: f for f in (status, start, supervise, follow, stop, sees, tpu, versions)}
    request = io.FileIO(0, closefd=False).readline()  # Unbuffered, because `follow` reads on.
    if (answer := verbs[sys.argv[1]](**json.loads(request))) is not None:
        _answer(answer)
