"""Every target implements this interface."""

from collections.abc import Sequence
from typing import IO, ClassVar, Protocol

from tasks.dispatch.findings import Finding
from tasks.dispatch.launch.connection import Host
from tasks.dispatch.launch.restarts import TimeLimit
from tasks.dispatch.leases.usage import Meter
from tpu_engine.protocol.events import OnEvent, StageResult
from tpu_engine.protocol.job import Job
from tpu_engine.recipe.compute import Compute


class Target(Protocol):
    """A target acquires the hosts of one run, launches jobs on them and releases them.

    It finds them from `compute` and the lease's URI alone, because the process that releases them (a retry, the
    cancel hook, `reap`) is often not the one that acquired them.
    """

    is_remote: ClassVar[bool]
    """If true, jobs outlive their flow, and so need a lease in the store."""
    is_replaceable: ClassVar[bool]
    """If true, `acquire` makes up for lost hosts. SIGTERM is then the notice of a preemption, and the job goes on."""

    compute: Compute
    lease_uri: str
    time_limit: TimeLimit
    meter: Meter
    has_launched: bool
    """If true, this process has followed a job here. Until then, the job of a dead flow may be running."""
    expected_jobs: list[Job]
    """These jobs have been or may be launched. A target that chooses the size of its disks makes room for all."""

    def __init__(self, compute: Compute, lease_uri: str) -> None:
        self.compute = compute
        self.lease_uri = lease_uri
        self.time_limit = TimeLimit()
        self.meter = Meter(compute.price, compute.orphan_timeout if self.is_remote else 0)
        self.has_launched = False
        self.expected_jobs = []

    @classmethod
    def resolve(cls, compute: Compute) -> Compute:
        """Return a recipe's `compute`, with what the target takes from elsewhere filled in."""
        return compute

    @classmethod
    def check_store(cls, store_root: str) -> None:
        """Refuse a store that the hosts could not read. It asks nothing of the network."""
        return

    def examine(self, store_root: str | None) -> list[Finding]:
        """Check what can be known before any host is asked for. It creates nothing."""
        return []

    def find(self) -> list[Host]:
        """List the hosts that are there now. It creates nothing."""

    def acquire(self, on_event: OnEvent) -> list[Host]:
        """Return the hosts once they are ready, creating only what is missing.

        It is called whenever a job needs new processes.
        """

    def launch(self, job: Job, locks: Sequence[IO[str]], on_event: OnEvent) -> StageResult:
        """Run a job on all hosts, in the last job's processes if those still wait.

        A process on this machine inherits `locks`, so they last as long as it does.
        """

    def dismiss(self) -> None:
        """Give no more jobs to the processes that `launch` left waiting. The hosts stay."""

    def renew(self, on_event: OnEvent) -> None:
        """Keep the hosts from expiring. Another thread calls this every few seconds while a flow holds the lease."""
        return

    def stop_job(self, patience: float) -> None:
        """Stop a job that outlived its flow. It may save, until it has been silent for `patience` seconds."""
        return

    def release(self, patience: float) -> None:
        """Stop the run's job as `stop_job` does, and give back what `acquire` created."""
