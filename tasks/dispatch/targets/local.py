"""With `compute.target: local`, jobs run in children of the flow, which end when it does."""

import contextlib
import os
from collections.abc import Sequence
from typing import IO

from tasks.dispatch.launch.children import Children
from tasks.dispatch.launch.connection import Host
from tasks.dispatch.leases.locks import lock
from tasks.dispatch.targets.protocol import Target
from tpu_engine.hardware import chips, gpu_memory
from tpu_engine.protocol.events import OnEvent, StageResult
from tpu_engine.protocol.job import Job
from tpu_engine.recipe.compute import Compute
from tpu_engine.worker.process import jobs_folder


class LocalTarget(Target):
    """This target is the flow's own machine. There is no host to connect to, and none to give back."""

    is_remote = False
    is_replaceable = False

    def __init__(self, compute: Compute, lease_uri: str) -> None:
        super().__init__(compute, lease_uri)
        self.children = Children()
        self.held = contextlib.ExitStack()
        self.host_lock: IO[str] | None = None

    def find(self) -> list[Host]:
        return []

    def acquire(self, on_event: OnEvent) -> list[Host]:
        return []

    def launch(self, job: Job, locks: Sequence[IO[str]], on_event: OnEvent) -> StageResult:
        if not self.host_lock and (accelerator := self._taken_whole()):
            waiting = f"Waiting for the podtune run that has this machine's {accelerator}"
            self.host_lock = self.held.enter_context(lock(jobs_folder() / "host.lock", waiting, on_event))
            (jobs_folder() / "current.json").unlink(missing_ok=True)  # The agent would take the lock for that job's.
        self.meter.start(chips.count_of(chips.platform_for(self.compute.wanted_platform())))
        inherited = [*locks, self.host_lock] if self.host_lock else locks
        return self.children.run(job, inherited, on_event, self.time_limit)

    def _taken_whole(self) -> str | None:
        """Name the accelerator of which a job would leave nothing to another run, if there is one."""
        platform = chips.platform_for(self.compute.wanted_platform())
        if platform == "cuda" and not gpu_memory.is_shared(os.environ | self.compute.env):
            return "GPU"
        return "TPU" if platform == "tpu" else None

    def dismiss(self) -> None:
        self.host_lock = None
        self.meter.stop()  # Another run may have the chips before the next job does.
        with self.held:
            self.children.dismiss()

    def release(self, patience: float) -> None:
        return
