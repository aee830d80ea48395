"""A job's process, as its parent sees it. The parent is the flow on the local target, and the agent on a host."""

import contextlib
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import psutil

from tpu_engine.protocol.events import ExitEvent
from tpu_engine.storage import store

FROZEN_SECONDS = 10
HUGE_PAGES = "glibc.malloc.hugetlb=1"  # On a CPU, each step maps its gigabytes of temporaries anew.
RETURN_FREED_BUFFERS = f"glibc.malloc.mmap_threshold={2**21}:glibc.malloc.trim_threshold={2**22}"


def jobs_folder() -> Path:
    """Holds this host's lock and its recent jobs. Hosts may share a home folder."""
    return store.cache_dir("jobs", socket.gethostname())


def _malloc_settings(job_file: str) -> str:
    """Threads that move weights would keep their freed buffers. Returning them slows a CPU's steps by a tenth."""
    takes_steps = store.read_json(job_file)["stage"] in ("train", "bench")
    return HUGE_PAGES if takes_steps else f"{HUGE_PAGES}:{RETURN_FREED_BUFFERS}"


class JobProcess:
    """Its stdin is a lifeline: on `stop`, or when the parent dies and the pipe closes, the job saves and leaves."""

    def __init__(self, job_file: str, env: Mapping[str, str], output: IO[Any] | int, locks: Sequence[int]) -> None:
        self.child = subprocess.Popen(
            [sys.executable, "-P", "-m", "tpu_engine", job_file],
            env={"GLIBC_TUNABLES": _malloc_settings(job_file), **env, "PYTHONUNBUFFERED": "1"},
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            pass_fds=locks,  # So they stay locked while it lives, whatever the parent does.
        )

    def stop(self) -> None:
        assert self.child.stdin
        with contextlib.suppress(OSError, ValueError):  # It has ended already.
            self.child.stdin.write(b"\n")

    def kill(self) -> None:
        self.child.kill()

    def wait(self) -> ExitEvent:
        """Wait for it to end. A process that stays suspended is killed, since its peers would wait for it for ever."""
        suspended = 0
        while self.child.poll() is None:
            with contextlib.suppress(subprocess.TimeoutExpired, psutil.NoSuchProcess):
                suspended = suspended + 1 if psutil.Process(self.child.pid).status() == psutil.STATUS_STOPPED else 0
                if suspended > FROZEN_SECONDS:
                    self.kill()
                self.child.wait(timeout=1)
        assert self.child.stdin
        self.child.stdin.close()
        return ExitEvent(code=self.child.returncode, frozen=suspended > FROZEN_SECONDS)
