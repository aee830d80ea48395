"""On Kubernetes, a lease is an Indexed Job with a pod for each host, and the Job's Service and Secret."""

import base64
import math
import os
import sys
from typing import Any

from tasks.dispatch.targets.gke import disk
from tpu_engine.errors import BadInput
from tpu_engine.planning.slice_types import SliceType
from tpu_engine.recipe.compute import Compute, Tpu

Manifest = dict[str, Any]

MANAGED = {"app.kubernetes.io/managed-by": "podtune"}
INSTANCE = "app.kubernetes.io/instance"
SPOT = "cloud.google.com/gke-spot"
CONTAINER = "worker"
CACHE = "/cache"
SAVE_SECONDS = 600  # This is the longest grace period that Autopilot gives.
KEPT_SECONDS = 20  # A failed Job stays for long enough that a flow can read why.
CANNOT_START = [126, 127, 128]  # An image that has no shell exits with one of these.
# A pod only holds its host: the flow starts the jobs' process in it. On SIGTERM it lets the current job save.
KEEPER = r"""
stop() {
    cd "${PODTUNE_CACHE:-$XDG_CACHE_HOME/podtune}/jobs/$(uname -n)" || exit 143
    flock -n -s host.lock true || kill "$(sed -n 's/.*"pid": *\([0-9]*\).*/\1/p' current.json)"
    flock -s host.lock true
    exit 143
}
trap stop TERM
while true; do
    sleep 3600 &
    wait $!
done
"""


def slice_type(compute: Compute) -> SliceType:
    assert compute.tpu and compute.tpu.type
    try:
        return SliceType.named(compute.tpu.type)
    except BadInput as error:
        raise BadInput(f"compute.tpu.type: target: gke takes the types that can be planned for, and {error}") from None


def chips_per_host(compute: Compute) -> int:
    tpu = slice_type(compute)
    chips = compute.gke.chips_per_host or tpu.chips_per_host
    if chips not in (tpu.chips_per_host, min(tpu.chips, 4)):
        raise BadInput(f"compute.gke.chips_per_host: GKE has no {tpu.name} with hosts of {chips} chips")
    return chips


def host_count(compute: Compute) -> int:
    return slice_type(compute).chips // chips_per_host(compute)


def unattended_seconds(compute: Compute) -> int:
    """Return how long a Job outlasts its last renewal: until training has stopped by itself and had time to save."""
    return math.ceil(compute.orphan_timeout + min(compute.orphan_timeout, SAVE_SECONDS))


def labels(name: str) -> dict[str, str]:
    return {**MANAGED, INSTANCE: name}


def job(compute: Compute, name: str, disk_gib: int) -> Manifest:
    """Describe the Job. Its pods ask for `disk_gib` of their nodes' disks, unless the recipe asks otherwise."""
    hosts = host_count(compute)
    all_labels = {**compute.gke.labels, **labels(name)}
    failure_rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": CANNOT_START}},
    ]
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": all_labels},
        "spec": {
            "completionMode": "Indexed",
            "completions": hosts,
            "parallelism": hosts,
            "backoffLimit": hosts * compute.restarts,
            "podFailurePolicy": {"rules": failure_rules},
            "activeDeadlineSeconds": unattended_seconds(compute),
            "ttlSecondsAfterFinished": KEPT_SECONDS,
            "template": {"metadata": {"labels": all_labels}, "spec": _pod(compute, name, disk_gib)},
        },
    }


def service(name: str, job_uid: str) -> Manifest:
    """Describe the Service that gives the pods the names by which GKE tells libtpu of its peers."""
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {"job-name": name}}
    return {"apiVersion": "v1", "kind": "Service", "metadata": _owned(name, job_uid), "spec": spec}


def secret(name: str, job_uid: str, tokens: dict[str, str]) -> Manifest:
    data = {variable: base64.b64encode(os.fsencode(token)).decode() for variable, token in tokens.items()}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": _owned(name, job_uid), "immutable": True, "data": data}


def _owned(name: str, job_uid: str) -> Manifest:
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": job_uid, "blockOwnerDeletion": True}
    return {"name": name, "labels": labels(name), "ownerReferences": [owner]}


def _pod(compute: Compute, name: str, disk_gib: int) -> Manifest:
    assert compute.tpu
    gke = compute.gke
    tpu = slice_type(compute)
    chips = {"google.com/tpu": str(chips_per_host(compute))}
    container = {
        "name": CONTAINER,
        "image": gke.image or f"python:{sys.version_info.major}.{sys.version_info.minor}-slim",
        "command": ["sh", "-c", KEEPER],
        "env": [{"name": "XDG_CACHE_HOME", "value": CACHE}],
        "envFrom": [{"secretRef": {"name": name}}],
        "resources": {"requests": {disk.RESOURCE: f"{disk_gib}Gi", **gke.requests, **chips}, "limits": chips},
        "volumeMounts": [{"name": "cache", "mountPath": CACHE}],
    }
    slice_selector = {
        "cloud.google.com/gke-tpu-accelerator": tpu.chip.gke_accelerator,
        "cloud.google.com/gke-tpu-topology": tpu.topology_name,
    }
    capacity_selector = _capacity_selector(compute.tpu)
    taints = ["google.com/tpu", *capacity_selector]  # A pool may be tainted with the label of its capacity.
    pod: Manifest = {
        "subdomain": name,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": SAVE_SECONDS,
        "serviceAccountName": gke.service_account,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "nodeSelector": {**slice_selector, **capacity_selector, **gke.node_selector},
        "tolerations": [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in taints],
        "containers": [container],
        "volumes": [{"name": "cache", "emptyDir": {}}],
    }
    if compute.tpu.capacity == "on-demand":  # No label says so, and a pool of spot nodes need not be tainted.
        terms = [{"matchExpressions": [{"key": SPOT, "operator": "DoesNotExist"}]}]
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        pod["affinity"] = {"nodeAffinity": required}
    return pod


def _capacity_selector(tpu: Tpu) -> dict[str, str]:
    if tpu.capacity == "spot":
        return {SPOT: "true"}
    if tpu.capacity == "flex-start":
        return {"cloud.google.com/gke-flex-start": "true"}
    if tpu.reservation:
        return {
            "cloud.google.com/reservation-name": tpu.reservation,
            "cloud.google.com/reservation-affinity": "specific",
        }
    return {}
