"""Some jobs run in child processes of the flow: the local target's, planning, and the conversions that no host does."""

import contextlib
import io
import os
import socket
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from tasks.dispatch.launch.gang import Gang
from tasks.dispatch.launch.restarts import FurthestProgress, TimeLimit
from tasks.dispatch.launch.tokens import withheld_secrets
from tasks.dispatch.leases.locks import exclusive
from tpu_engine.errors import HostFailure
from tpu_engine.protocol.events import ExitEvent, LogEvent, OnEvent, StageResult, parse_event
from tpu_engine.protocol.job import Job
from tpu_engine.protocol.stages.convert import ConvertJob
from tpu_engine.recipe.compute import Compute
from tpu_engine.worker.mailbox import Mailbox
from tpu_engine.worker.process import JobProcess

_running: set["LocalRank"] = set()
_failed: dict[str, FurthestProgress] = {}  # Prefect is about to try the jobs with these ids again.


class LocalRank:
    """A local rank is one of a gang's processes, on this machine."""

    is_out_of_reach = False

    def __init__(self, name: str, job: Job, env: Mapping[str, str], locks: Sequence[IO[str]]) -> None:
        self.name = name
        self.folder = tempfile.TemporaryDirectory(prefix="podtune-")
        self.mailbox = Mailbox(Path(self.folder.name, "job.json"))
        self.mailbox.job_file.write_text(job.model_dump_json(), encoding="utf-8")
        self.process = JobProcess(self.mailbox.job_file, env, subprocess.PIPE, [file.fileno() for file in locks])

    def deliver(self, job: Job) -> bool:
        return self in _running and self.mailbox.deliver(job.model_dump_json())

    def stop(self) -> None:
        self.process.stop()

    def kill(self) -> None:
        self.process.kill()

    def close(self) -> None:
        self.process.kill()
        self.process.child.wait()  # It holds the run's locks until it is gone.
        self.folder.cleanup()

    def start(self, report: OnEvent) -> None:
        def read() -> None:
            assert self.process.child.stdout
            with io.TextIOWrapper(self.process.child.stdout, errors="replace") as lines:
                for line in lines:
                    report(parse_event(line))

        def wait() -> None:
            ending = self.process.wait()
            reader.join(timeout=5)  # A library's helper process may keep the pipe open.
            _running.discard(self)
            report(ExitEvent(code=ending.code, frozen=ending.frozen))

        _running.add(self)
        reader = threading.Thread(target=read, daemon=True)
        reader.start()
        threading.Thread(target=wait, daemon=True).start()


class Children:
    """These `compute.processes` children do one job after another."""

    def __init__(self) -> None:
        self.gang = Gang([])  # These are the last job's processes, which may be waiting for the next.

    def run(self, job: Job, locks: Sequence[IO[str]], on_event: OnEvent, time_limit: TimeLimit) -> StageResult:
        """Run a job on the children that wait for one, or else on new ones, which inherit `locks`.

        Prefect tries a stage again a few times. A retry that gets further than the earlier tries uses up none of those.
        """
        is_retry = job.id in _failed
        furthest = _failed.pop(job.id, None) or FurthestProgress()
        while True:
            try:
                gang = self._start(time_limit.apply(job), locks)
                return gang.run(job, on_event, furthest)
            except HostFailure as error:
                has_advanced = furthest.take_advance()
                if not (is_retry and has_advanced):
                    _failed[job.id] = furthest
                    raise
                on_event(LogEvent(level="warning", message=f"{error}\nResuming, since it got further than before"))
                time_limit.check()

    def dismiss(self) -> None:
        """End the children that wait for another job."""
        self.gang.close()

    def _start(self, job: Job, locks: Sequence[IO[str]]) -> Gang:
        if self.gang.deliver(job):
            return self.gang
        compute = job.recipe.compute
        withheld = withheld_secrets(compute)  # A rehearsal must not pass on a secret that the hosts would lack.
        inherited = {name: value for name, value in os.environ.items() if name not in withheld}
        env = {**inherited, **compute.env, "PODTUNE_PROCESSES": str(compute.processes)}
        with socket.create_server(("127.0.0.1", 0)) as free:
            env["PODTUNE_COORDINATOR"] = f"127.0.0.1:{free.getsockname()[1]}"
        ranks = [
            LocalRank(f"process {rank}", job, {**env, "PODTUNE_RANK": str(rank)}, locks)
            for rank in range(compute.processes)
        ]
        self.gang = Gang(ranks)
        return self.gang


def run_here(job: Job, on_event: OnEvent) -> StageResult:
    """Run a job as one process on this machine's CPU, whatever the recipe's target."""
    asked = job.recipe.compute
    job = with_compute(job, Compute(platform="cpu", max_silence=asked.max_silence, secrets=asked.secrets))
    with contextlib.ExitStack() as held:
        locks = []
        if isinstance(job, ConvertJob):
            locks.append(held.enter_context(exclusive(job.converted, on_event, stop_local_jobs)))
        children = Children()
        held.callback(children.dismiss)
        return children.run(job, locks, on_event, TimeLimit())


def with_compute(job: Job, compute: Compute) -> Job:
    return job.model_copy(update={"recipe": job.recipe.model_copy(update={"compute": compute})})


def stop_local_jobs() -> None:
    """Ask this process's jobs to save and leave. A task in another thread gets no signal, and would carry on."""
    for rank in list(_running):
        rank.stop()
