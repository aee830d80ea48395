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
from tasks.dispatch.gang import OnEvent, log
from tpu_engine import store
from tpu_engine.errors import BadInput, PodtuneError
from tpu_engine.recipe.compute import Ssh, Tpu

Node = tpu_v2.Node
PROVISION_SECONDS = 1800  # Once a zone has said yes, the slice is worth waiting for beyond `wait`.
LOST = (Node.State.PREEMPTED, Node.State.TERMINATED, Node.State.STOPPED, Node.State.HIDDEN, Node.State.UNKNOWN)


def paths(tpu: Tpu, name: str) -> dict[str, str]:
    return {zone: f"{cloud.location(tpu, zone)}/queuedResources/{name}" for zone in tpu.zone}


def find(tpu: Tpu, name: str) -> Node | None:
    """The node of this name, whoever created it."""
    return next(filter(None, (cloud.node(path) for path in paths(tpu, name).values())), None)


def obtain(tpu: Tpu, ssh: Ssh, name: str, lease_uri: str | None, on_event: OnEvent) -> Node:
    """A ready slice: the one that we have, or else a new one. Zones take turns, each with a share of `tpu.wait`."""
    deadline, share = time.monotonic() + tpu.wait, tpu.wait / len(tpu.zone)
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
                on_event(log(f"{zone}: {str(error).splitlines()[0]}", "warning"))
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
    path, deadline = paths(tpu, name)[zone], time.monotonic() + seconds
    requested, shown, pause = False, None, cloud.pauses()
    while True:
        resource = cloud.get(path)
        if resource is None and (requested or seconds <= 0):
            raise NoCapacity("no time was left to ask" if seconds <= 0 else "the request has vanished")
        if resource is None:
            on_event(log(f"Requesting {name}, a {tpu.capacity} {tpu.type} in {zone}"))
            labels, metadata = {cloud.LABEL: "run" if lease_uri else "pod"}, _metadata(ssh, lease_uri)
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
                on_event(log(f"{name} is {(node.state if node else state).name}: replacing it", "warning"))
            cloud.delete(path)  # A dead request still counts against the quota.
            if requested:
                raise _failure(resource)
            deadline = time.monotonic() + seconds
            continue
        if time.monotonic() > deadline + PROVISION_SECONDS * (state in (State.PROVISIONING, State.ACTIVE)):
            cloud.delete(path)
            raise NoCapacity(f"still {state.name} when its time was up")
        if shown != (shown := state):
            on_event(log(f"{name} is {state.name}"))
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
    if not ssh.key and not key.exists() and not (key := store.cache_dir("ssh") / "id_ed25519").exists():
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], stdin=subprocess.DEVNULL, check=True)
    user = ssh.user or ("podtune" if getpass.getuser() == "root" else getpass.getuser())  # Cloud images refuse root.
    return ssh.model_copy(update={"user": user, "key": str(key)})


def hosts(node: Node, tpu: Tpu, ssh: Ssh) -> list[Host]:
    zone, name = node.name.split("/")[3::2]
    found = []
    for worker, endpoint in enumerate(node.network_endpoints):
        # Addresses pass from slice to slice, so a host's key is recorded under the slice's own number.
        options = [f"-oHostKeyAlias=tpu.{node.id}-{worker}", "-oStrictHostKeyChecking=accept-new"]
        if ssh.via in ("direct", "internal"):
            address = (ssh.via == "direct" and endpoint.access_config.external_ip) or endpoint.ip_address
            found.append(ssh_host(f"worker {worker}", address, _login(ssh), *options))
            continue
        words = ["gcloud", *["alpha"] * (ssh.via == "iap"), "compute", "tpus", "tpu-vm", "ssh"]
        words += [f"{ssh.user}@{name}" if ssh.user else name, f"--project={tpu.project}", f"--zone={zone}"]
        words += [f"--worker={worker}", "--quiet", *["--tunnel-through-iap"] * (ssh.via == "iap")]
        words += [f"--ssh-key-file={ssh.key}"] * bool(ssh.key)
        config = [f"-F{ssh.config}"] * bool(ssh.config)
        found.append(Host(f"worker {worker}", (*words, "--command"), ("--", *config, *OPTIONS, *options)))
    return found
