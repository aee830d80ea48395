"""The orchestrator works a host through this program: `python -P -m tpu_engine.worker.agent VERB`, over ssh.

The request is one JSON line on stdin, so neither a user's text nor a token passes through a shell or argv. A job runs
in a process under a detached supervisor and writes to a log, so it outlives any connection. That process then waits
for the next job of its lease.

An agent starts several times for each job, so it imports no large library.
"""

import contextlib
import fcntl
import io
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any

from tpu_engine.hardware import chips
from tpu_engine.storage import store
from tpu_engine.worker import messages
from tpu_engine.worker.mailbox import Mailbox
from tpu_engine.worker.messages import CurrentJob, FollowAnswer, FollowMode, HostStatus, Message, ProcessExit
from tpu_engine.worker.process import JobProcess, jobs_folder

RESERVED_SECONDS = 60  # Between its stages, a run keeps the host.
KEPT_JOBS = 20
LEAVING_SECONDS = 3  # A process that only waits for a job has left by then, when it is asked to.
DYING_SECONDS = 30  # A killed job has freed the host by then.


def status() -> HostStatus:
    """Describe the newest job here, and say whether it has the host."""
    current = _current()
    with _open_host_lock() as lock:
        running = not _try_lock(lock, fcntl.LOCK_SH)
    waiting = running and current.attempt is not None and _mailbox(current.attempt).is_open
    reserved = _heartbeat_age() < RESERVED_SECONDS
    chip_count = chips.count() or chips.gpu_count()
    return HostStatus(**asdict(current), running=running, waiting=waiting, reserved=reserved, chips=chip_count)


def start(request: messages.StartRequest) -> messages.StartAnswer:
    """Start a process for a job under a supervisor, unless the host is taken."""
    with _open_host_lock() as lock:
        if not _try_lock(lock, fcntl.LOCK_EX):
            return messages.StartAnswer(started=False)
        _set_current(CurrentJob())  # The last job's number must not be signalled now that the lock is held again.
        coordinator = _coordinator(request.env["PODTUNE_COORDINATOR"])
        for old in sorted(jobs_folder().glob("*/"), key=os.path.getmtime)[:-KEPT_JOBS]:
            shutil.rmtree(old, ignore_errors=True)
        folder = jobs_folder() / request.attempt
        store.write_bytes(str(_mailbox(request.attempt).job_file), request.spec.encode())
        _heartbeat_file().touch()
        with (folder / "log").open("ab") as log:
            supervisor = subprocess.Popen(
                # `slice_guard` knows a run's job by the last two words.
                [sys.executable, "-P", "-m", "tpu_engine.worker.agent", messages.SuperviseRequest.verb, request.run],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
        _set_current(CurrentJob(run=request.run, job=request.job, attempt=request.attempt, pid=supervisor.pid))
        order = messages.SuperviseRequest(
            attempt=request.attempt,
            lock=lock.fileno(),
            env={**request.env, "PODTUNE_COORDINATOR": coordinator},
            orphan_timeout=request.orphan_timeout,
            max_silence=request.max_silence,
        )
        assert supervisor.stdin
        with supervisor.stdin as stdin:
            stdin.write(order.to_json().encode())
    return messages.StartAnswer(started=True, coordinator=coordinator)


def deliver(request: messages.DeliverRequest) -> messages.DeliverAnswer:
    """Give a job to the attempt's process, if that still waits for one."""
    host = status()
    if not host.waiting or host.stopping or host.attempt != request.attempt:
        return messages.DeliverAnswer(delivered=False)
    offset = (jobs_folder() / request.attempt / "log").stat().st_size
    _set_current(replace(_current(), job=request.job, offset=offset))
    return messages.DeliverAnswer(delivered=_mailbox(request.attempt).deliver(request.spec))


def supervise(request: messages.SuperviseRequest) -> None:
    """Run the jobs' process to its end, and stop it if the orchestrator's heartbeats cease."""

    def halt(*_: object) -> None:
        _set_current(replace(_current(), stopping=True))
        process.stop()

    def watchdog() -> None:
        while _heartbeat_age() < request.orphan_timeout:
            time.sleep(1)
        print(f"No orchestrator for {request.orphan_timeout:.0f} s: saving and stopping.", flush=True)
        halt()
        silence = _Silence(request.attempt)
        while silence.seconds() < request.max_silence:
            time.sleep(1)
        process.kill()

    folder = jobs_folder() / request.attempt
    job_file = _mailbox(request.attempt).job_file
    process = JobProcess(job_file, _job_environment(request.env), sys.stdout, [request.lock])
    signal.signal(signal.SIGTERM, halt)
    threading.Thread(target=watchdog, daemon=True).start()
    store.write_bytes(str(folder / "exit.json"), process.wait().to_json().encode())


def follow(request: messages.FollowRequest) -> None:
    """Send the log's lines until the process ends. Each further line on stdin is a `FollowMode`, and a heartbeat."""
    mode = FollowMode(request.mode)
    offset = request.offset
    last_contact = time.monotonic()
    with (jobs_folder() / request.attempt / "log").open("rb") as log:
        while time.monotonic() - last_contact < RESERVED_SECONDS:
            host = status()  # Before the log is read, so that a job that is over has written all of it.
            offset = _send_whole_lines(log, offset)
            if not host.running or host.attempt != request.attempt:
                ending = _exit_of(request.attempt)
                _answer(FollowAnswer(exit_code=ending.code, frozen=ending.frozen))
                return
            if mode is FollowMode.READ:
                _answer(FollowAnswer())
                return
            if mode in (FollowMode.STOP, FollowMode.KILL):
                _end_job(host, kill=mode is FollowMode.KILL)
            if select.select([0], [], [], 0.1)[0]:
                words = os.read(0, 4096).decode().split()
                if not words:
                    return
                mode = FollowMode(words[-1])
                last_contact = time.monotonic()
                if mode is not FollowMode.WATCH:
                    _heartbeat_file().touch()


def stop(request: messages.StopRequest) -> messages.StopAnswer:
    """End a run's job and free the host."""
    host = status()
    if host.run is None or host.attempt is None or request.run not in (None, host.run):
        return messages.StopAnswer(stopped=None)
    patience = max(request.patience, LEAVING_SECONDS) if host.waiting else request.patience
    silence = _Silence(host.attempt)
    while status().running and _current().attempt == host.attempt:
        if silence.seconds() > patience + DYING_SECONDS:
            raise TimeoutError("the host's lock is still held")
        _end_job(host, kill=silence.seconds() >= patience)
        time.sleep(0.1)
    if _current().run == host.run:
        _heartbeat_file().unlink(missing_ok=True)
    return messages.StopAnswer(stopped=host.job if host.running and not host.waiting else None)


def check_store(request: messages.StoreRequest) -> messages.StoreAnswer:
    """Find whether this host can read a file that the orchestrator wrote, and write beside it."""
    probe = f"{request.uri}.{os.urandom(4).hex()}"
    try:
        store.write_bytes(probe, store.read_bytes(request.uri))
        store.remove(probe)
    except Exception as error:
        # gcsfs raises a plain OSError for a 403.
        is_permanent = isinstance(error, FileNotFoundError | PermissionError) or "Forbidden" in str(error)
        return messages.StoreAnswer(problem=f"{type(error).__name__}: {error}", is_permanent=is_permanent)
    return messages.StoreAnswer()


def tpu(request: messages.TpuRequest) -> messages.TpuAnswer:
    """Count the chips and name the processes that hold them, killing those if asked to."""
    holders = chips.holders()
    if request.evict:
        for pid in holders:
            os.kill(pid, signal.SIGKILL)
    return messages.TpuAnswer(chips=chips.count(), holders=", ".join(holders.values()))


def gpu() -> messages.GpuAnswer:
    """Count the GPUs, and say whether this Python's JAX can use them."""
    return messages.GpuAnswer(gpus=chips.gpu_count(), has_plugin=chips.has_cuda_plugin())


def versions(request: messages.VersionsRequest) -> messages.VersionsAnswer:
    """Report the installed version of each named package."""
    from tpu_engine.worker.installed import installed_versions  # It loads the recipe, which would slow every verb.

    return messages.VersionsAnswer(versions=installed_versions(request.names))


class _Silence:
    """This measures how long a job's log has not grown, from now on. A save reports its progress there."""

    def __init__(self, attempt: str) -> None:
        self.log = jobs_folder() / attempt / "log"
        self.size = 0
        self.grew_at = time.monotonic()

    def seconds(self) -> float:
        size = self.log.stat().st_size
        if size > self.size:
            self.size = size
            self.grew_at = time.monotonic()
        return time.monotonic() - self.grew_at


def _job_environment(given: dict[str, str]) -> dict[str, str]:
    """Build a job's environment. A recipe's PYTHONPATH comes after ours, which leads to the engine."""
    paths = filter(None, [os.environ.get("PYTHONPATH"), given.get("PYTHONPATH")])
    return {**os.environ, **given, "PYTHONPATH": os.pathsep.join(paths)}


def _coordinator(given: str) -> str:
    """Return the coordinator's address and port. What is not given is this host's."""
    if ":" in given:
        return given
    address = given or os.environ["SSH_CONNECTION"].split()[2]  # Behind NAT, this is the inner address.
    if ":" in address:
        address = f"[{address}]"
    with socket.create_server(("", 0)) as free:
        return f"{address}:{free.getsockname()[1]}"


def _send_whole_lines(log: IO[bytes], offset: int) -> int:
    """Send the lines from `offset`, and return the offset after them."""
    log.seek(offset)
    for line in log:
        if not line.endswith(b"\n"):
            break
        offset += len(line)
        _answer(FollowAnswer(line=line.decode(errors="replace"), offset=offset))
    return offset


def _exit_of(attempt: str) -> ProcessExit:
    path = jobs_folder() / attempt / "exit.json"
    if not path.exists():  # The supervisor was killed.
        return ProcessExit(code=-signal.SIGKILL)
    return ProcessExit.from_json(path.read_bytes())


def _end_job(job: CurrentJob, kill: bool) -> None:
    """Signal the job. While the host's lock is held its group has a member, so its number is nobody else's."""
    if job.pid is None:
        return
    with contextlib.suppress(ProcessLookupError):
        if kill:
            os.killpg(job.pid, signal.SIGKILL)
        elif not _current().stopping:
            os.kill(job.pid, signal.SIGTERM)


def _mailbox(attempt: str) -> Mailbox:
    return Mailbox(jobs_folder() / attempt / "job.json")


def _open_host_lock() -> IO[str]:
    return (jobs_folder() / "host.lock").open("a")


def _try_lock(lock: IO[str], mode: int) -> bool:
    try:
        fcntl.flock(lock, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _current() -> CurrentJob:
    path = jobs_folder() / "current.json"
    return CurrentJob.from_json(path.read_bytes()) if path.exists() else CurrentJob()


def _set_current(job: CurrentJob) -> None:
    store.write_json(str(jobs_folder() / "current.json"), asdict(job))


def _heartbeat_file() -> Path:
    return jobs_folder() / "heard"


def _heartbeat_age() -> float:
    try:
        return time.time() - _heartbeat_file().stat().st_mtime
    except FileNotFoundError:
        return float("inf")


def _answer(answer: Message) -> None:
    print(messages.ANSWER_MARK + answer.to_json(), flush=True)


HANDLERS: dict[type[messages.AgentRequest], Callable[[Any], Message | None]] = {
    messages.StatusRequest: lambda request: status(),
    messages.StartRequest: start,
    messages.DeliverRequest: deliver,
    messages.SuperviseRequest: supervise,
    messages.FollowRequest: follow,
    messages.StopRequest: stop,
    messages.StoreRequest: check_store,
    messages.TpuRequest: tpu,
    messages.GpuRequest: lambda request: gpu(),
    messages.VersionsRequest: versions,
}


def main(verb: str) -> None:
    (kind,) = (kind for kind in HANDLERS if kind.verb == verb)
    line = io.FileIO(0, closefd=False).readline()  # The read is unbuffered, because `follow` reads on.
    if answer := HANDLERS[kind](kind.from_json(line)):
        _answer(answer)


if __name__ == "__main__":
    main(sys.argv[1])
