"""The `local` target: jobs are children of the flow, and end when it does."""

import contextlib
import io
import os
import socket
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from typing import IO

from tasks.dispatch.gang import Event, Gang, OnEvent
from tasks.dispatch.locks import lock, lock_folder
from tpu_engine import chips, store
from tpu_engine.job import Job, parse_event
from tpu_engine.process import SAVE_SECONDS, JobProcess

_running: set["LocalRank"] = set()


class LocalRank:
    def __init__(self, name: str, job_file: str, env: Mapping[str, str], locks: Sequence[IO[str]]) -> None:
        self.name = name
        self.process = JobProcess(job_file, env, subprocess.PIPE, locks)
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


class LocalWorkers:
    def __init__(self, run_dir: str) -> None:
        self.run_dir = run_dir
        self.run_lock: IO[str] | None = None

    def run(self, job: Job, on_event: OnEvent) -> Event:
        compute = job.recipe.compute
        if self.run_dir and job.stage != "devices":
            self.run_lock = self.run_lock or lock_folder(self.run_dir, on_event)
        with contextlib.ExitStack() as stack:
            locks = [self.run_lock] if self.run_lock else []
            if chips.count() and compute.wanted_platform() != "cpu":
                waiting = "Waiting for the podtune run that has this machine's TPU"
                locks.append(stack.enter_context(lock(store.cache_dir("jobs") / "host.lock", waiting, on_event)))
            return _run(job, compute.processes, locks, on_event)

    def release(self) -> None:
        if self.run_lock:
            self.run_lock.close()


def run_here(job: Job, on_event: OnEvent) -> Event:
    """Run a job as one process on this machine's CPU, whatever the recipe's target."""
    on_cpu = type(job.recipe.compute)(platform="cpu", max_silence=job.recipe.compute.max_silence)
    job = job.model_copy(update={"recipe": job.recipe.model_copy(update={"compute": on_cpu})})
    with contextlib.ExitStack() as stack:
        locks = [stack.enter_context(lock_folder(job.converted, on_event))] if job.stage == "convert" else []
        return _run(job, 1, locks, on_event)


def stop_local_jobs() -> None:
    """For a flow that is ending early: a task in another thread never hears of a signal, and would carry on."""
    for rank in list(_running):
        rank.stop()


def _run(job: Job, processes: int, locks: Sequence[IO[str]], on_event: OnEvent) -> Event:
    with socket.create_server(("127.0.0.1", 0)) as free:
        peers = {"PODTUNE_PROCESSES": str(processes), "PODTUNE_COORDINATOR": f"127.0.0.1:{free.getsockname()[1]}"}
    with tempfile.NamedTemporaryFile("w", prefix=f"podtune-{job.stage}-", suffix=".json", encoding="utf-8") as file:
        file.write(job.model_dump_json())
        file.flush()
        ranks = [
            LocalRank(f"process {rank}", file.name, {**os.environ, **peers, "PODTUNE_RANK": str(rank)}, locks)
            for rank in range(processes)
        ]
        return Gang(ranks, on_event).run(job.recipe.compute.max_silence, patience=SAVE_SECONDS)
