"""With `compute.target: gke`, a Kubernetes Job holds a slice for the run.

Kubernetes places and replaces its pods, and deletes it all when the flow stops extending its deadline. Jobs reach the
pods as they reach any remote host, with `exec` in the place of ssh.
"""

import functools
import importlib.util
import math
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tasks.dispatch.findings import Finding
from tasks.dispatch.launch.connection import Host
from tasks.dispatch.launch.tokens import host_settings, tokens
from tasks.dispatch.targets.bucket_checks import examine_bucket
from tasks.dispatch.targets.gke import disk, manifests
from tasks.dispatch.targets.gke.causes import Cause, Severity, causes, refuse_full_disk
from tasks.dispatch.targets.gke.records import ClusterEvent, JobState, PodState
from tasks.dispatch.targets.remote import RemoteTarget
from tpu_engine.errors import BadInput, HostFailure, PodtuneError
from tpu_engine.protocol.events import LogEvent, OnEvent
from tpu_engine.recipe.compute import Compute

if TYPE_CHECKING:
    from tasks.dispatch.targets.gke.client import Namespace

LONGEST_PAUSE = 5
BRIEF_SECONDS = 15  # A check or a renewal waits this long for an answer, and does not sit out an outage.
STUCK_SECONDS = 300  # Pods that have their nodes may fail to start for this long.


class GkeTarget(RemoteTarget):
    """This target is a run's Job. The Kubernetes client is an extra, and slow to import, so it comes late."""

    is_replaceable = True
    boot_seconds = 60

    def __init__(self, compute: Compute, lease_uri: str) -> None:
        super().__init__(compute, lease_uri)
        self.first_address = ""
        self.job_with_service: str | None = None  # The Job with this uid has been given its Service and Secret.
        self.shown_events: set[str] = set()
        self.disk_gib: int | None = None  # It is set if this process has chosen the size of the pods' disks.

    @classmethod
    def resolve(cls, compute: Compute) -> Compute:
        manifests.host_count(compute)  # It refuses a slice that GKE does not have.
        if compute.gke.context and compute.gke.namespace:
            return compute
        _require_client()
        from tasks.dispatch.targets.gke import client

        return compute.model_copy(update={"gke": client.resolved(compute.gke)})

    @functools.cached_property
    def namespace(self) -> "Namespace":
        _require_client()
        from tasks.dispatch.targets.gke.client import Namespace

        return Namespace(self.compute.gke)

    def examine(self, store_root: str | None) -> list[Finding]:
        _require_client()
        from tasks.dispatch.targets.gke.client import RBAC_REMEDY

        where = f"namespace {self.compute.gke.namespace}"
        try:
            missing = self.namespace.with_patience(BRIEF_SECONDS).missing_rights()
        except PodtuneError as error:
            return [Finding(where, "credentials", False, str(error))]
        detail = f"your account may not {', '.join(missing)}. {RBAC_REMEDY}" if missing else "all that a run needs"
        zone = self.compute.gke.node_selector.get("topology.kubernetes.io/zone")
        return [Finding(where, "rights", not missing, detail), *examine_bucket(store_root, [zone] if zone else [])]

    def find(self) -> list[Host]:
        """List the running pods as hosts.

        With no lease, as for `podtune pod`, they are those of the namespace's only run.
        """
        pods = self.namespace.pods(manifests.labels(self.slice_name) if self.lease_uri else manifests.MANAGED)
        return self._hosts(pods) if len({pod.job for pod in pods}) == 1 else []

    def acquire(self, on_event: OnEvent) -> list[Host]:
        began = time.monotonic()
        seconds = self.queue_seconds()
        host_count = manifests.host_count(self.compute)
        first_seen: dict[Cause, float] = {}
        pauses = _pauses()
        job: JobState | None = self._ensure_job(on_event)
        while job:
            pods = self._pods_of(job)
            events = self._show_events(job, pods, on_event)
            running = [pod for pod in pods if pod.is_running]
            refuse_full_disk(pods)
            if len(running) == host_count and not job.ending:
                self.first_address = running[0].address
                return self._hosts(running)
            found = causes(pods, events, host_count)
            _warn_or_give_up(found, first_seen, on_event)
            if job.ending:
                raise HostFailure(f"the Job {self.slice_name} has ended: {job.ending}")
            if time.monotonic() - began > seconds:
                self.time_limit.check()
                raise self._time_is_up(seconds, found)
            time.sleep(next(pauses))
            job = self.namespace.job(self.slice_name)
        raise HostFailure(f"the Job {self.slice_name} was deleted")

    def renew(self, on_event: OnEvent) -> None:
        namespace = self.namespace.with_patience(BRIEF_SECONDS)
        if job := namespace.job(self.slice_name):
            self._extend_deadline(namespace, job)
            self._show_events(job, self._pods_of(job), on_event)

    def release(self, patience: float) -> None:
        try:
            self.stop_job(patience)  # Otherwise the pods would wait for a save that nobody wants.
        finally:
            self._delete()

    def coordinator(self) -> str:
        return self.compute.coordinator or self.first_address

    def job_environment(self) -> dict[str, str]:
        """Return a job's variables without the tokens and secrets, which the pods have from their Secret."""
        return host_settings()

    def _ensure_job(self, on_event: OnEvent) -> JobState | None:
        """Return the run's Job, creating it with its Service and Secret if there is none that will do."""
        name = self.slice_name
        job = self.namespace.job(name)
        if job and job.ending:
            on_event(LogEvent(level="warning", message=f"The Job {name} has ended ({job.ending}): replacing it"))
            self._delete()
            job = None
        needed_gib = disk.needed_gib(self.compute, self.expected_jobs)
        if job and self.disk_gib and needed_gib > self.disk_gib:
            on_event(LogEvent(message=f"The pods of {name} have no room for this run's data: replacing them"))
            self._delete()
            job = None
        if job:
            self._extend_deadline(self.namespace, job)
        else:
            on_event(LogEvent(message=f"Creating the Job {name} in {self.namespace.name}, for a {self._wanted()}"))
            disk_gib = needed_gib + disk.SPARE_GIB
            self.namespace.create(manifests.job(self.compute, name, disk_gib))
            self.disk_gib = None if disk.RESOURCE in self.compute.gke.requests else disk_gib
            job = self.namespace.job(name)
        if job and job.uid != self.job_with_service:
            self.namespace.create(manifests.secret(name, job.uid, tokens(self.compute.secrets)))
            self.namespace.create(manifests.service(name, job.uid))
            self.job_with_service = job.uid
        return job

    def _extend_deadline(self, namespace: "Namespace", job: JobState) -> None:
        """Extend the Job's deadline, which Kubernetes counts from the Job's start."""
        if job.started and not job.ending:
            age = math.ceil(max(time.time() - job.started, 0))
            namespace.set_deadline(self.slice_name, age + manifests.unattended_seconds(self.compute))

    def _delete(self) -> None:
        deadline = time.monotonic() + 2 * manifests.SAVE_SECONDS
        self.namespace.delete_job(self.slice_name)
        pauses = _pauses()
        while self.namespace.job(self.slice_name):
            if time.monotonic() > deadline:
                raise PodtuneError(f"the Job {self.slice_name} is still being deleted: see `kubectl get pods`")
            time.sleep(next(pauses))

    def _pods_of(self, job: JobState) -> list[PodState]:
        return self.namespace.pods({"batch.kubernetes.io/controller-uid": job.uid})

    def _hosts(self, pods: list[PodState]) -> list[Host]:
        return [self.namespace.host(f"worker {pod.rank}", pod.name) for pod in pods if pod.is_running]

    def _show_events(self, job: JobState, pods: list[PodState], on_event: OnEvent) -> list[ClusterEvent]:
        """Show the Job's new events, and return all of them. Routine events are shown for the first host only."""
        ours = {job.uid, *(pod.uid for pod in pods)}
        foremost = {job.uid, *(pod.uid for pod in pods if pod.rank == 0)}
        events = [event for event in self.namespace.events() if event.subject_uid in ours]
        for event in events:
            is_notable = event.is_warning or event.reason in ("Killing", "Preempted") or event.subject_uid in foremost
            text = f"{event.reason}: {event.message}"
            if is_notable and text not in self.shown_events:
                self.shown_events.add(text)
                on_event(LogEvent(message=f"{event.subject}: {text}"))
        return events

    def _time_is_up(self, seconds: float, found: list[Cause]) -> PodtuneError:
        key = "resume_wait" if self.is_resuming else "wait"
        opening = f"no {self._wanted()} in {seconds:.0f} s (compute.tpu.{key})"
        return PodtuneError("\n".join([opening, *(cause.text for cause in found)]))

    def _wanted(self) -> str:
        assert self.compute.tpu
        return f"{self.compute.tpu.capacity} {self.compute.tpu.type}"


def _require_client() -> None:
    if not importlib.util.find_spec("kubernetes"):
        raise BadInput("compute.target: gke needs the Kubernetes client: install podtune with its gke extra")


def _warn_or_give_up(found: list[Cause], first_seen: dict[Cause, float], on_event: OnEvent) -> None:
    """Raise for a cause that is not worth more waiting."""
    for cause in found:
        if cause not in first_seen and cause.severity is Severity.DOUBTFUL:
            on_event(LogEvent(level="warning", message=cause.text))
        waited = time.monotonic() - first_seen.setdefault(cause, time.monotonic())
        if cause.severity is Severity.FINAL or (cause.severity is Severity.BILLED and waited > STUCK_SECONDS):
            raise BadInput(cause.text)


def _pauses() -> Iterator[float]:
    pause = 0.25
    while True:
        yield pause
        pause = min(1.5 * pause, LONGEST_PAUSE)
