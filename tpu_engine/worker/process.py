"""A parent starts and stops the jobs' process here. That is the flow on the local target, and the agent on a host."""

import contextlib
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import psutil

from tpu_engine.storage import store
from tpu_engine.worker.messages import ProcessExit

FROZEN_SECONDS = 10
DEFAULT_ENV = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # On a CPU, each step maps its gigabytes of temporaries anew.
    "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",  # Every host would say that it has no PyTorch.
}


def jobs_folder() -> Path:
    """Return the folder with this host's lock and its recent jobs. Hosts may share a home folder."""
    return store.cache_dir("jobs", socket.gethostname())


class JobProcess:
    """This child does jobs. On `stop`, or when the parent dies and its stdin closes, it saves and leaves."""

    def __init__(self, job_file: Path, env: Mapping[str, str], output: IO[Any] | int, locks: Sequence[int]) -> None:
        self.child = subprocess.Popen(
            [sys.executable, "-P", "-m", "tpu_engine", job_file],
            env={**DEFAULT_ENV, **env, "PYTHONUNBUFFERED": "1"},
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            pass_fds=locks,  # They stay locked while it lives, whatever the parent does.
        )

    def stop(self) -> None:
        assert self.child.stdin
        with contextlib.suppress(OSError, ValueError):  # It has ended already.
            self.child.stdin.write(b"\n")

    def kill(self) -> None:
        self.child.kill()

    def wait(self) -> ProcessExit:
        """Wait for the process to end.

        One that stays suspended is killed, since its peers would wait for it for ever.
        """
        suspended = 0
        while self.child.poll() is None:
            with contextlib.suppress(subprocess.TimeoutExpired, psutil.NoSuchProcess):
                suspended = suspended + 1 if psutil.Process(self.child.pid).status() == psutil.STATUS_STOPPED else 0
                if suspended > FROZEN_SECONDS:
                    self.kill()
                self.child.wait(timeout=1)
        assert self.child.stdin
        self.child.stdin.close()
        return ProcessExit(code=self.child.returncode, frozen=suspended > FROZEN_SECONDS)
