"""These records hold what podtune reads of a Job, a pod and an event.

In the client's own objects, every field is optional.
"""

from dataclasses import dataclass
from typing import Any

from tasks.dispatch.targets.gke.manifests import INSTANCE

INDEX = "batch.kubernetes.io/job-completion-index"


@dataclass(frozen=True)
class JobState:
    uid: str
    started: float | None  # It is in seconds since the epoch.
    ending: str | None  # This says why the Job will make no more pods.

    @classmethod
    def of(cls, job: Any) -> "JobState":
        ending = "it is being deleted" if job.metadata.deletion_timestamp else None
        for condition in job.status.conditions or []:
            if condition.status == "True" and condition.type in ("FailureTarget", "Failed", "Complete"):
                ending = condition.message or condition.type
        start = job.status.start_time
        return cls(job.metadata.uid, start.timestamp() if start else None, ending)


@dataclass(frozen=True)
class ContainerState:
    """This describes a container that is not running."""

    image: str
    reason: str
    message: str
    exit_code: int | None  # It is None while the container waits to start.


@dataclass(frozen=True)
class PodState:
    name: str
    uid: str
    job: str
    rank: int
    address: str
    is_running: bool
    has_ended: bool
    unplaced: str | None  # This says why the pod has no node.
    eviction: str | None  # This says why its node has evicted it.
    containers: list[ContainerState]

    @classmethod
    def of(cls, pod: Any) -> "PodState":
        unplaced = None
        is_running = pod.status.phase == "Running" and not pod.metadata.deletion_timestamp
        for condition in pod.status.conditions or []:
            if condition.type == "PodScheduled" and condition.status == "False":
                unplaced = condition.message or condition.reason
            if condition.type == "Ready" and condition.status != "True":
                is_running = False  # The pod of a lost node stays Running for minutes.
        containers = []
        for container in pod.status.container_statuses or []:
            if state := container.state.waiting or container.state.terminated:
                exit_code = state.exit_code if container.state.terminated else None
                containers.append(ContainerState(container.image, state.reason, state.message or "", exit_code))
        return cls(
            name=pod.metadata.name,
            uid=pod.metadata.uid,
            job=pod.metadata.labels[INSTANCE],
            rank=int(pod.metadata.annotations[INDEX]),
            address=pod.status.pod_ip or "",
            is_running=is_running,
            has_ended=pod.status.phase in ("Failed", "Succeeded"),
            unplaced=unplaced,
            eviction=pod.status.message if pod.status.reason == "Evicted" else None,
            containers=containers,
        )


@dataclass(frozen=True)
class ClusterEvent:
    subject: str  # This names the object that the event is about.
    subject_uid: str
    is_warning: bool
    reason: str
    message: str

    @classmethod
    def of(cls, event: Any) -> "ClusterEvent":
        subject = event.involved_object
        return cls(subject.name, subject.uid, event.type == "Warning", event.reason or "", event.message or "")
