"""These functions set up a Cloud TPU slice's node, tell whether it can be used, and build its hosts' ssh commands."""

import getpass
import ipaddress
import shlex
import subprocess
from pathlib import Path

from google.cloud import tpu_v2

from tasks.dispatch.launch.connection import OPTIONS, Host, ssh_host
from tasks.dispatch.targets.cloud_tpu import api
from tpu_engine.errors import BadInput, HostFailure, Stopped
from tpu_engine.recipe.compute import Compute, Ssh, Tpu
from tpu_engine.storage import store
from tpu_engine.worker import slice_guard

Node = tpu_v2.Node
LOST = (Node.State.PREEMPTED, Node.State.TERMINATED, Node.State.STOPPED, Node.State.HIDDEN, Node.State.UNKNOWN)
HUGE_PAGES = "echo always >/sys/kernel/mm/transparent_hugepage/enabled"  # JAX starts and ends slowly without them.


def paths(tpu: Tpu, name: str) -> dict[str, str]:
    return {zone: f"{api.location(tpu, zone)}/queuedResources/{name}" for zone in tpu.zone}


def find(tpu: Tpu, name: str) -> Node | None:
    """Find the node of this name, whoever created it."""
    return next(filter(None, (api.node(path) for path in paths(tpu, name).values())), None)


def require(tpu: Tpu, name: str) -> Node:
    """Return the node of this name, which must be there and ready."""
    node = find(tpu, name)
    if not node:
        raise BadInput(f"compute.tpu: there is no {name} in {', '.join(tpu.zone)}; `podtune pod up` makes one")
    if node.state in LOST:
        raise Stopped(f"{name} is {node.state.name}. Bring it back, and run the recipe again to resume")
    if not is_ready(node):
        raise HostFailure(f"{name} is {condition(node)}")
    return node


def is_unhealthy(node: Node) -> bool:
    """Tell whether maintenance has taken a node's hosts.

    Such a node may be READY all the same. Nodes that work report the other kinds of ill health too.
    """
    return node.health == Node.Health.UNHEALTHY_MAINTENANCE


def is_ready(node: Node) -> bool:
    return node.state == Node.State.READY and not is_unhealthy(node)


def condition(node: Node) -> str:
    if is_unhealthy(node):
        return f"{node.health.name} ({node.health_description or 'no cause is given'})"
    return node.state.name


def ready_hosts(tpu: Tpu, ssh: Ssh, name: str) -> list[Host]:
    """List the hosts of the node of this name. There are none unless it is ready."""
    node = find(tpu, name)
    return hosts(node, tpu, ssh) if node and is_ready(node) else []


def delete(tpu: Tpu, name: str) -> list[str]:
    """Delete a slice that podtune created, in whichever zone it is, and return its path if there was one."""
    return [path for path in paths(tpu, name).values() if api.delete(path)]


def has_external_addresses(ssh: Ssh) -> bool:
    return ssh.via in ("direct", "gcloud")


def node_metadata(compute: Compute, path: str, lease_uri: str | None) -> dict[str, str]:
    """Build a new node's metadata. A slice from `podtune pod up` has no lease, and stays until it is deleted."""
    ssh = compute.ssh
    metadata = {"startup-script": _startup_script(path, lease_uri, compute.orphan_timeout)}
    if lease_uri:
        metadata[api.LEASE] = lease_uri
    if ssh.via in ("direct", "internal"):  # gcloud sees to its own key.
        login = _login(ssh)
        try:
            metadata["ssh-keys"] = f"{login.user}:{Path(f'{login.key}.pub').read_text().strip()}"
        except FileNotFoundError as error:
            raise BadInput(f"compute.ssh.key: its public half is not at {error.filename}") from None
    return metadata


def _startup_script(path: str, lease_uri: str | None, orphan_timeout: float) -> str:
    """Write the script that each host runs as root when it boots, before any orchestrator has reached it."""
    lines = ["#!/bin/bash", HUGE_PAGES]
    if lease_uri:
        source = Path(slice_guard.__file__).read_text()
        guard = shlex.join(["python3", "-u", "-c", source, path, lease_uri, str(orphan_timeout)])
        lines.append(f"setsid {guard} </dev/null >>/var/log/podtune-guard.log 2>&1 &")
    return "\n".join(lines) + "\n"


def _login(ssh: Ssh) -> Ssh:
    """Fill in the ssh user and key.

    gcloud's key is preferred, since it also opens slices that gcloud made. Without it, podtune keeps a key of its own.
    """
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
    """List a node's workers, each with the command that reaches it."""
    found = []
    for worker, endpoint in enumerate(_endpoints(node)):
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


def _endpoints(node: Node) -> list[tpu_v2.NetworkEndpoint]:
    """Return one endpoint for each host.

    A node lists a host once for each network, so those nearest to the first address are taken.
    """
    endpoints = list(node.network_endpoints)
    if len(node.network_configs) < 2 or not endpoints:
        return endpoints
    addresses = [int(ipaddress.ip_address(endpoint.ip_address)) for endpoint in endpoints]
    by_shared_prefix = sorted(range(len(endpoints)), key=lambda index: addresses[index] ^ addresses[0])
    host_count = len(endpoints) // len(node.network_configs)
    return [endpoints[index] for index in sorted(by_shared_prefix[:host_count])]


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
