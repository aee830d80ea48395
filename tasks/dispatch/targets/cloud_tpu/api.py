"""These functions make the few requests that podtune needs of the Cloud TPU API.

A slice is a queued resource with one node.
"""

import contextlib
import datetime
import functools
import itertools
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import requests
from google.api_core import exceptions
from google.api_core.retry import Retry
from google.auth import exceptions as auth
from google.auth.credentials import AnonymousCredentials
from google.cloud import tpu_v2

from tpu_engine.errors import BadInput, PodtuneError
from tpu_engine.recipe.compute import Tpu

T = TypeVar("T")
State = tpu_v2.QueuedResourceState.State
LABEL = "podtune"  # All that we create has this label: `run` for a run's slice, `pod` for `podtune pod up`'s.
LEASE = "podtune-lease"  # This key of a node's metadata says where to read whether a run still holds it.
RUNTIMES = {"v5litepod": "v2-alpha-tpuv5-lite", "v5p": "v2-alpha-tpuv5", "v6e": "v2-alpha-tpuv6e"}
OUTAGE_SECONDS = 600
DELETE_SECONDS = 1800
APPEAR_SECONDS = 300  # A new request may be NOT_FOUND at first.
PURPOSE_BY_NAME = {r"podtune-[0-9a-f]{16}": "run", "podtune-pod": "pod"}
ADDRESS_REMEDY = (
    "Each host takes one of the region's external addresses. Raise that quota under IAM & Admin > Quotas, or do "
    "without them: compute.ssh.via: iap, with Cloud NAT in the region"
)
SERVING_REMEDY = (
    "A v5e slice of up to 8 chips draws on the quota for serving, which is 4 by default and is no part of a TRC grant. "
    "Ask for v5e-16 or larger, or for more of that quota under IAM & Admin > Quotas"
)
QUOTA_REMEDY = (
    "Quota is granted by zone, type and capacity (spot or on-demand): match compute.tpu to your grant, delete the "
    "idle slices that `podtune pod status` lists, or ask for more under IAM & Admin > Quotas"
)
LOGIN = "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS"


class NoCapacity(PodtuneError):
    """The zone has no such slice to give at present."""


class QuotaInUse(BadInput):
    """A quota refused the slice, and may allow it once another slice is gone."""


def emulator() -> str | None:
    return os.environ.get("PODTUNE_TPU_EMULATOR_HOST")


def client() -> tpu_v2.TpuClient:
    return _client(emulator())


@functools.cache
def _client(emulator: str | None) -> tpu_v2.TpuClient:
    if emulator:
        options = {"api_endpoint": emulator}
        return tpu_v2.TpuClient(transport="rest", credentials=AnonymousCredentials(), client_options=options)
    return tpu_v2.TpuClient(transport="rest")


def pauses() -> Iterator[float]:
    """Return the seconds between looks at a resource that is changing."""
    return itertools.chain((0.25, 0.5, 1, 1, 2, 2, 4, 4, 8), itertools.repeat(10))


def call(request: Callable[[tpu_v2.TpuClient], T]) -> T:
    """Make a request, and sit out rate limits and outages.

    NotFound and Conflict pass through; other refusals get their remedy.
    """
    patiently = Retry(predicate=_is_transient, initial=0.5, maximum=10, timeout=OUTAGE_SECONDS)
    try:
        return patiently(lambda: request(client()))()
    except (exceptions.NotFound, exceptions.Conflict):
        raise
    except (auth.DefaultCredentialsError, auth.RefreshError) as error:
        raise BadInput(f"no usable Google credentials: {LOGIN} ({error})") from None
    except exceptions.RetryError as error:
        raise PodtuneError(f"the Cloud TPU API has failed for {OUTAGE_SECONDS} s: {error.cause}") from None
    except exceptions.GoogleAPIError as error:
        raise explained(error) or error from None


def _is_transient(error: Exception) -> bool:
    is_from_api = isinstance(
        error, exceptions.GoogleAPIError | auth.TransportError | requests.RequestException | TimeoutError
    )
    return is_from_api and explained(error) is None


def explained(error: Exception) -> PodtuneError | None:
    """Turn an error of the API into one with a remedy. Return None if it will pass by itself."""
    said = getattr(error, "message", str(error))
    text = said.lower()
    if "in_use_addresses" in text:
        return QuotaInUse(f"{said}\n{ADDRESS_REMEDY}")
    if isinstance(error, exceptions.TooManyRequests) and "capacity" in text:
        return NoCapacity(said)
    if isinstance(error, exceptions.TooManyRequests) and ("quota" not in text or "per minute" in text):
        return None
    if isinstance(error, exceptions.TooManyRequests):
        kind = BadInput if re.search(r"limit: 0\b", text) else QuotaInUse
        return kind(f"{said}\n{SERVING_REMEDY if 'serving' in text else QUOTA_REMEDY}")
    if isinstance(error, exceptions.Unauthorized):
        return BadInput(f"{said}\nTo sign in, {LOGIN}")
    if isinstance(error, exceptions.Forbidden) and ("has not been used" in text or "is disabled" in text):
        return BadInput(f"{said}\nRun `gcloud services enable tpu.googleapis.com`")
    if isinstance(error, exceptions.Forbidden):
        return BadInput(
            f"{said}\nYour account needs roles/tpu.admin and roles/iam.serviceAccountUser on the project, "
            "and the project must be allowed this TPU type in this zone"
        )
    return BadInput(f"compute.tpu: {said}") if isinstance(error, exceptions.ClientError) else None


def location(tpu: Tpu, zone: str) -> str:
    return f"projects/{tpu.project}/locations/{zone}"


def create(tpu: Tpu, zone: str, name: str, seconds: float, *, public: bool, **node: Any) -> None:
    """Join the zone's queue. The request lapses after `seconds`, even if nobody is left to withdraw it."""
    assert tpu.type
    parent = location(tpu, zone)
    kind = tpu.type.replace("v5e-", "v5litepod-")
    node |= {
        "accelerator_type": kind,
        "runtime_version": tpu.runtime or RUNTIMES.get(kind.partition("-")[0], "tpu-ubuntu2204-base"),
        "network_config": {"enable_external_ips": public, "network": tpu.network, "subnetwork": tpu.subnetwork},
        "service_account": {"email": tpu.service_account} if tpu.service_account else None,
    }
    resource = tpu_v2.QueuedResource(
        tpu={"node_spec": [{"parent": parent, "node_id": name, "node": node}]},
        spot={} if tpu.capacity == "spot" else None,
        reservation_name=f"{parent}/reservations/{tpu.reservation or '-'}" if tpu.capacity == "reserved" else None,
        queueing_policy={"valid_until_duration": datetime.timedelta(seconds=int(seconds) + 60)},
    )
    request = {"parent": parent, "queued_resource_id": name, "queued_resource": resource}
    try:
        with contextlib.suppress(exceptions.Conflict):  # An earlier try got through, though its answer did not.
            call(lambda tpus: tpus.create_queued_resource(request, timeout=60).result(timeout=300))
    except exceptions.NotFound as error:
        raise BadInput(f"compute.tpu: {error.message}") from None
    deadline = time.monotonic() + APPEAR_SECONDS
    for pause in pauses():
        if get(f"{parent}/queuedResources/{name}") or time.monotonic() > deadline:
            return
        time.sleep(pause)


def get(path: str) -> tpu_v2.QueuedResource | None:
    with contextlib.suppress(exceptions.NotFound):
        return call(lambda tpus: tpus.get_queued_resource(name=path, timeout=60))
    return None


def node(path: str) -> tpu_v2.Node | None:
    """Fetch the node at this path, or the node of the queued resource at this path."""
    with contextlib.suppress(exceptions.NotFound):
        return call(lambda tpus: tpus.get_node(name=path.replace("/queuedResources/", "/nodes/"), timeout=60))
    return None


def slices(parent: str) -> list[tpu_v2.QueuedResource]:
    """List the slices in a zone that podtune created."""
    return [r for r in call(lambda tpus: list(tpus.list_queued_resources(parent=parent, timeout=60))) if purpose(r)]


def all_slices(project: str) -> list[tpu_v2.QueuedResource]:
    found: list[tpu_v2.QueuedResource] = []
    token = None
    while token != "":
        request = {"name": f"projects/{project}", "page_token": token}
        page = call(functools.partial(tpu_v2.TpuClient.list_locations, request=request, timeout=60))
        for zone in page.locations:
            with contextlib.suppress(BadInput):  # Some zones may be closed to this project.
                found += slices(f"projects/{project}/locations/{zone.location_id}")
        token = page.next_page_token
    return found


def purpose(resource: tpu_v2.QueuedResource) -> str | None:
    """Return `run` or `pod` for a slice that podtune created, and None for any other.

    The service is not known to return a request's labels. So podtune's own names count too, and the node's labels.
    """
    for spec in resource.tpu.node_spec:
        if LABEL in spec.node.labels:
            return spec.node.labels[LABEL]
    for pattern, made_for in PURPOSE_BY_NAME.items():
        if re.fullmatch(pattern, resource.name.rpartition("/")[2]):
            return made_for
    found = node(resource.name)
    return found.labels.get(LABEL) if found else None


def lease_of(resource: tpu_v2.QueuedResource) -> str | None:
    """Return the lease of a run's slice, if the request or its node tells."""
    for spec in resource.tpu.node_spec:
        if LEASE in spec.node.metadata:
            return spec.node.metadata[LEASE]
    found = node(resource.name)
    return found.metadata.get(LEASE) if found else None


def withdraw(path: str) -> bool:
    """Take a request of ours out of the queue. Return False if it is too late, because it is being provisioned."""
    if call(functools.partial(_ask_to_delete, path)) and get(path):
        return False
    delete(path, is_ours=True)
    return True


def delete(path: str, is_ours: bool = False) -> bool:
    """Delete a slice of ours, and wait until it is gone. Return False if there was none."""
    deadline = time.monotonic() + DELETE_SECONDS
    pause = pauses()
    existed = False
    refusal = ""
    while resource := get(path):
        is_ours = is_ours or bool(purpose(resource))  # One match is enough: its labels may go with its node.
        if not is_ours:
            raise BadInput(f"podtune did not create {path}, so it will not delete it")
        if time.monotonic() > deadline:
            raise PodtuneError(f"{path} is still there, and may be billed: delete it in the Cloud console. {refusal}")
        existed = True
        if resource.state.state not in (State.DELETING, State.SUSPENDING):
            refusal = call(functools.partial(_ask_to_delete, path))
        time.sleep(next(pause))
    return existed


def _ask_to_delete(path: str, tpus: tpu_v2.TpuClient) -> str:
    try:
        tpus.delete_queued_resource({"name": path, "force": True}, timeout=60)
    except (exceptions.BadRequest, exceptions.Conflict, exceptions.NotFound) as error:
        return error.message  # A slice cannot be deleted while it is being provisioned.
    return ""
