"""Getting a slice from the first zone that has one, and the ssh commands for its hosts."""

import getpass
import subprocess
import time
from pathlib import Path

from google.api_core import exceptions as api
from google.cloud import tpu_v2

from tasks.dispatch import cloud
from tasks.dispatch.cloud import NoCapacity, State
from tasks.dispatch.connection import OPTIONS, Host, ssh_host
from tpu_engine.errors import BadInput, HostFailure, PodtuneError, Stopped
from tpu_engine.protocol.events import LogEvent, OnEvent
from tpu_engine.recipe.compute import Ssh, Tpu
from tpu_engine.storage import store

Node = tpu_v2.Node
PROVISION_SECONDS = 1800  # Once a zone has said yes, the slice is worth waiting for beyond `wait`.
LOST = (Node.State.PREEMPTED, Node.State.TERMINATED, Node.State.STOPPED, Node.State.HIDDEN, Node.State.UNKNOWN)


def paths(tpu: Tpu, name: str) -> dict[str, str]:
    return {zone: f"{cloud.location(tpu, zone)}/queuedResources/{name}" for zone in tpu.zone}


def find(tpu: Tpu, name: str) -> Node | None:
    """The node of this name, whoever created it."""
    return next(filter(None, (cloud.node(path) for path in paths(tpu, name).values())), None)


def require(tpu: Tpu, name: str) -> Node:
    """The node of this name, which must be there and ready."""
    node = find(tpu, name)
    if not node:
        raise BadInput(f"compute.tpu: there is no {name} in {', '.join(tpu.zone)}; `podtune pod up` makes one")
    if node.state in LOST:
        raise Stopped(f"{name} is {node.state.name}. Bring it back, and the same command resumes")
    if node.state != Node.State.READY:
        raise HostFailure(f"{name} is {node.state.name}")
    return node


def ready_hosts(tpu: Tpu, ssh: Ssh, name: str) -> list[Host]:
    """The hosts of the node of this name; none unless it is ready."""
    node = find(tpu, name)
    return hosts(node, tpu, ssh) if node and node.state == Node.State.READY else []


def delete(tpu: Tpu, name: str) -> list[str]:
    """Delete a slice that podtune created, in whichever zone it is, and return its path if there was one."""
    return [path for path in paths(tpu, name).values() if cloud.delete(path)]


def obtain(tpu: Tpu, ssh: Ssh, name: str, lease_uri: str | None, on_event: OnEvent) -> Node:
    """A ready slice: the one that we have, or else a new one. Zones take turns, each with a share of `tpu.wait`."""
    deadline = time.monotonic() + tpu.wait
    share = tpu.wait / len(tpu.zone)
    where = paths(tpu, name)
    zones = sorted(where, key=lambda zone: cloud.get(where[zone]) is None)
    problems: dict[str, PodtuneError] = {}
    for pause in cloud.pauses():
        for zone in zones:
            if isinstance(problems.get(zone), BadInput):
                continue
            try:
                return _obtain_in(zone, tpu, ssh, name, lease_uri, min(share, deadline - time.monotonic()), on_event)
            except (NoCapacity, BadInput) as error:
                problems[zone] = error
                on_event(LogEvent(level="warning", message=f"{zone}: {str(error).splitlines()[0]}"))
        if all(isinstance(problem, BadInput) for problem in problems.values()):
            raise BadInput(_listed(problems))
        if time.monotonic() + pause >= deadline:
            break
        time.sleep(pause)
    raise NoCapacity(
        f"no {tpu.capacity} {tpu.type} in {tpu.wait:.0f} s. Raise compute.tpu.wait, add zones, or ask for a smaller "
        f"type or another capacity.\n{_listed(problems)}"
    )


def _listed(problems: dict[str, PodtuneError]) -> str:
    return "\n".join(f"{zone}: {problem}" for zone, problem in problems.items())


def _obtain_in(
    zone: str, tpu: Tpu, ssh: Ssh, name: str, lease_uri: str | None, seconds: float, on_event: OnEvent
) -> Node:
    path = paths(tpu, name)[zone]
    deadline = time.monotonic() + seconds
    requested = False
    shown = None
    pause = cloud.pauses()
    while True:
        resource = cloud.get(path)
        if resource is None and (requested or seconds <= 0):
            raise NoCapacity("no time was left to ask" if seconds <= 0 else "the request has vanished")
        if resource is None:
            on_event(LogEvent(message=f"Requesting {name}, a {tpu.capacity} {tpu.type} in {zone}"))
            labels = {cloud.LABEL: "run" if lease_uri else "pod"}
            metadata = _metadata(ssh, lease_uri)
            public = ssh.via in ("direct", "gcloud")
            cloud.create(tpu, zone, name, seconds, public=public, labels=labels, metadata=metadata)
            requested = True
            continue
        if not cloud.purpose(resource):
            raise BadInput(f"{path} exists, and podtune did not create it")
        state = resource.state.state
        node = cloud.node(path) if state == State.ACTIVE else None
        if node and node.state == Node.State.READY:
            return node
        is_lost = state in (State.FAILED, State.SUSPENDING, State.SUSPENDED, State.DELETING)
        if is_lost or (node and node.state in LOST):
            if not requested:
                on_event(
                    LogEvent(level="warning", message=f"{name} is {(node.state if node else state).name}: replacing it")
                )
            cloud.delete(path)  # A dead request still counts against the quota.
            if requested:
                raise _failure(resource)
            deadline = time.monotonic() + seconds
            continue
        grace = PROVISION_SECONDS if state in (State.PROVISIONING, State.ACTIVE) else 0
        if time.monotonic() > deadline + grace:
            cloud.delete(path)
            raise NoCapacity(f"still {state.name} when its time was up")
        if state != shown:
            shown = state
            on_event(LogEvent(message=f"{name} is {state.name}"))
        time.sleep(next(pause))


def _failure(resource: tpu_v2.QueuedResource) -> PodtuneError:
    error = resource.state.failed_data.error
    known = cloud.explained(api.from_grpc_status(error.code, error.message)) if error.code else None
    return known or NoCapacity(error.message or "the slice was taken back at once")


def _metadata(ssh: Ssh, lease_uri: str | None) -> dict[str, str]:
    metadata = {cloud.LEASE: lease_uri} if lease_uri else {}
    if ssh.via in ("direct", "internal"):  # gcloud sees to its own key.
        login = _login(ssh)
        try:
            metadata["ssh-keys"] = f"{login.user}:{Path(f'{login.key}.pub').read_text().strip()}"
        except FileNotFoundError as error:
            raise BadInput(f"compute.ssh.key: its public half is not at {error.filename}") from None
    return metadata


def _login(ssh: Ssh) -> Ssh:
    """gcloud's key, if there is one, also opens slices that gcloud made. Otherwise podtune keeps its own."""
    key = Path(ssh.key or Path.home() / ".ssh" / "google_compute_engine")
    if not ssh.key and not key.exists():
        key = _own_key()
    user = ssh.user or ("podtune" if getpass.getuser() == "root" else getpass.getuser())  # Cloud images refuse root.
    return ssh.model_copy(update={"user": user, "key": str(key)})


def _own_key() -> Path:
    key = store.cache_dir("ssh") / "id_ed25519"
    if not key.exists():
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], stdin=subprocess.DEVNULL, check=True)
    return key


def hosts(node: Node, tpu: Tpu, ssh: Ssh) -> list[Host]:
    """A node's workers, each with the command that reaches it."""
    found = []
    for worker, endpoint in enumerate(node.network_endpoints):
        # Addresses pass from slice to slice, so a host's key is recorded under the slice's own number.
        options = [f"-oHostKeyAlias=tpu.{node.id}-{worker}", "-oStrictHostKeyChecking=accept-new"]
        if ssh.via in ("direct", "internal"):
            address = (ssh.via == "direct" and endpoint.access_config.external_ip) or endpoint.ip_address
            found.append(ssh_host(f"worker {worker}", address, _login(ssh), *options))
        else:
            config = [f"-F{ssh.config}"] if ssh.config else []
            command = _gcloud_ssh(node, worker, tpu, ssh)
            found.append(Host(f"worker {worker}", (*command, "--command"), ("--", *config, *OPTIONS, *options)))
    return found


def _gcloud_ssh(node: Node, worker: int, tpu: Tpu, ssh: Ssh) -> list[str]:
    *_, zone, _, name = node.name.split("/")  # projects/P/locations/ZONE/nodes/NAME
    gcloud = ["gcloud", "alpha"] if ssh.via == "iap" else ["gcloud"]
    destination = f"{ssh.user}@{name}" if ssh.user else name
    flags = [f"--project={tpu.project}", f"--zone={zone}", f"--worker={worker}", "--quiet"]
    if ssh.via == "iap":
        flags.append("--tunnel-through-iap")
    if ssh.key:
        flags.append(f"--ssh-key-file={ssh.key}")
    return [*gcloud, "compute", "tpus", "tpu-vm", "ssh", destination, *flags]
