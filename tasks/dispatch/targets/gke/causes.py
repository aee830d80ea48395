"""These functions tell from what Kubernetes says why a Job's pods are not running, and give each cause's remedy."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

from tasks.dispatch.targets.gke import disk
from tasks.dispatch.targets.gke.manifests import CANNOT_START
from tasks.dispatch.targets.gke.records import ClusterEvent, PodState
from tpu_engine.errors import BadInput

PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
DISK_EVICTIONS = ("ephemeral local storage usage exceeds", "exceeded its local ephemeral storage limit")
IMAGE_REMEDY = "Check compute.gke.image, and that the nodes may reach and read its registry"


class Severity(Enum):
    """A cause's severity says how long it is worth waiting for it to pass."""

    ROUTINE = "routine"  # A wait for nodes is one.
    DOUBTFUL = "doubtful"  # It is worth a warning, and a wait that costs little.
    BILLED = "billed"  # The nodes are there, so it is worth a short wait only.
    FINAL = "final"


@dataclass(frozen=True)
class Cause:
    severity: Severity
    text: str


def causes(pods: list[PodState], events: list[ClusterEvent], hosts: int) -> list[Cause]:
    """List what holds up the pods, naming each cause once. `events` are those of the Job and of these pods."""
    found = [cause for pod in pods for cause in _of_pod(pod)]
    alive = [pod for pod in pods if not pod.has_ended]
    unplaced = {pod.uid for pod in alive if pod.unplaced}
    for event in events:
        if event.reason == "FailedCreate" and len(alive) < hosts:
            found.append(_of_refused_pod(event.message))
        elif event.reason in ("FailedScaleUp", "NotTriggerScaleUp") and event.subject_uid in unplaced:
            found.append(_of_failed_scale_up(event.message))
    return list(dict.fromkeys(found))


def refuse_full_disk(pods: list[PodState]) -> None:
    """Give up if a pod was evicted for what it wrote, since the pod that replaces it would write as much."""
    for pod in pods:
        if pod.eviction and any(sign in pod.eviction for sign in DISK_EVICTIONS):
            remedy = f"Set {disk.RESOURCE} in compute.gke.requests to more than that"
            raise BadInput(f"a pod filled its disk: {pod.eviction}\n{remedy}")


def _of_pod(pod: PodState) -> Iterator[Cause]:
    if pod.unplaced and not pod.has_ended:
        remedy = "A node pool of this type and capacity must exist, or GKE must be allowed to make one"
        if f"Insufficient {disk.RESOURCE}" in pod.unplaced:
            remedy = f"Give the nodes larger boot disks, or set {disk.RESOURCE} in compute.gke.requests to less"
        yield Cause(Severity.ROUTINE, f"no node for a pod: {pod.unplaced}\n{remedy}")
    for container in pod.containers:
        said = container.message or container.reason
        if container.reason in PULL_FAILURES:
            is_final = container.reason == "InvalidImageName" or "not found" in said
            severity = Severity.FINAL if is_final else Severity.BILLED
            yield Cause(severity, f"the image {container.image} cannot be pulled: {said}\n{IMAGE_REMEDY}")
        elif container.reason in ("CreateContainerConfigError", "CreateContainerError"):
            yield Cause(Severity.BILLED, f"a container cannot be created: {said}")
        elif container.exit_code in CANNOT_START:
            yield Cause(Severity.FINAL, f"the image {container.image} cannot start: {said}\nIt needs sh, tar and flock")


def _of_refused_pod(said: str) -> Cause:
    reason = said.partition("is forbidden: ")[2] or said  # This drops the pod's name, which is new at each try.
    if "exceeded quota" in reason:
        remedy = "Raise the namespace's ResourceQuota, or wait for the work that uses it"
        return Cause(Severity.DOUBTFUL, f"a pod is refused: {reason}\n{remedy}")
    if "must specify" in reason:
        return Cause(Severity.FINAL, f"a pod is refused: {reason}\nSet those in compute.gke.requests")
    if "service account" in reason:
        remedy = "Apply deployments/gke/rbac.yaml in this namespace, or set compute.gke.service_account"
        return Cause(Severity.FINAL, f"a pod is refused: {reason}\n{remedy}")
    is_final = "is forbidden" in said and "quota" not in reason  # A new quota refuses all until it is counted.
    return Cause(Severity.FINAL if is_final else Severity.DOUBTFUL, f"a pod is refused: {reason}")


def _of_failed_scale_up(said: str) -> Cause:
    if "quota" not in said.lower():
        return Cause(Severity.ROUTINE, said)
    remedy = "GKE draws on Compute Engine's TPU quota, not on a TRC grant: ask for more under IAM & Admin > Quotas"
    return Cause(Severity.DOUBTFUL, f"{said}\n{remedy}")
