"""The `local` target: jobs are children of the flow, and end when it does."""

import io
import os
import socket
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from typing import IO

from tasks.dispatch.gang import Event, Gang, OnEvent
from tasks.dispatch.locks import exclusive, lock
from tpu_engine import chips
from tpu_engine.job import Job, parse_event
from tpu_engine.process import SAVE_SECONDS, JobProcess, jobs_folder
from tpu_engine.recipe.compute import Compute

_running: set["LocalRank"] = set()


class LocalRank:
    def __init__(self, name: str, job_file: str, env: Mapping[str, str], locks: Sequence[IO[str]]) -> None:
        self.name = name
        self.process = JobProcess(job_file, env, subprocess.PIPE, [file.fileno() for file in locks])
        self.stop, self.kill = self.process.stop, self.process.kill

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
            report(ending)

        _running.add(self)
        (reader := threading.Thread(target=read, daemon=True)).start()
        threading.Thread(target=wait, daemon=True).start()


def run(job: Job, locks: Sequence[IO[str]], on_event: OnEvent) -> Event:
    if chips.platform_for(job.recipe.compute.wanted_platform()) != "tpu":
        return _run(job, locks, on_event)
    with lock(jobs_folder() / "host.lock", "Waiting for the podtune run that has this machine's TPU", on_event) as tpu:
        (jobs_folder() / "current.json").unlink(missing_ok=True)  # The agent would take the lock for that job's.
        return _run(job, [*locks, tpu], on_event)


def run_here(job: Job, on_event: OnEvent) -> Event:
    """Run a job as one process on this machine's CPU, whatever the recipe's target."""
    job = with_compute(job, Compute(platform="cpu", max_silence=job.recipe.compute.max_silence))
    if job.stage != "convert":
        return _run(job, [], on_event)
    with exclusive(job.converted, on_event, stop_local_jobs) as folder:
        return _run(job, [folder], on_event)


def with_compute(job: Job, compute: Compute) -> Job:
    return job.model_copy(update={"recipe": job.recipe.model_copy(update={"compute": compute})})


def stop_local_jobs() -> None:
    """For a flow that is ending early: a task in another thread never hears of a signal, and would carry on."""
    for rank in list(_running):
        rank.stop()


def _run(job: Job, locks: Sequence[IO[str]], on_event: OnEvent) -> Event:
    compute = job.recipe.compute
    env = {**os.environ, **compute.env, "PODTUNE_PROCESSES": str(compute.processes)}
    with socket.create_server(("127.0.0.1", 0)) as free:
        env["PODTUNE_COORDINATOR"] = f"127.0.0.1:{free.getsockname()[1]}"
    with tempfile.NamedTemporaryFile("w", prefix=f"podtune-{job.stage}-", suffix=".json", encoding="utf-8") as file:
        file.write(job.model_dump_json())
        file.flush()
        ranks = [
            LocalRank(f"process {rank}", file.name, {**env, "PODTUNE_RANK": str(rank)}, locks)
            for rank in range(compute.processes)
        ]
        return Gang(ranks, on_event).run(compute.max_silence, patience=SAVE_SECONDS)
