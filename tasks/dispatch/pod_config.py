"""From a recipe's `compute` to hosts. The Cloud TPU client is slow to import, so only a TPU brings it in."""

import os
from pathlib import Path

from pydantic import ValidationError

from tasks.dispatch.connection import Host, ssh_host
from tasks.dispatch.gang import OnEvent
from tpu_engine import store
from tpu_engine.errors import BadInput, HostFailure, Stopped
from tpu_engine.recipe.compute import Compute
from tpu_engine.recipe.loading import parse_yaml


def pod_file() -> Path:
    """Where `podtune pod configure` keeps its `compute` section."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "podtune" / "pod.yaml"


def resolved(compute: Compute) -> Compute:
    """`target: ssh` with no hosts means the configured pod. What the recipe sets apart from the defaults wins."""
    if compute.target != "ssh" or compute.hosts or compute.tpu:
        return compute
    if not pod_file().exists():
        raise BadInput("no hosts: give compute.hosts or compute.tpu in the recipe, or run `podtune pod configure`")
    saved = parse_yaml(pod_file().read_bytes(), str(pod_file()))
    try:
        return Compute.model_validate({**saved, **compute.model_dump(exclude_defaults=True)})
    except (ValidationError, TypeError) as error:
        raise BadInput(f"{pod_file()}: {error}") from None


def slice_name(compute: Compute, lease_uri: str) -> str:
    """A run always asks for the same name, which is how a restarted flow finds its slice."""
    return (compute.tpu and compute.tpu.name) or f"podtune-{store.digest(lease_uri)}"


def find(compute: Compute, lease_uri: str = "") -> list[Host]:
    """The hosts that are there now. It creates nothing."""
    if not compute.tpu:
        return [ssh_host(name, name, compute.ssh) for name in compute.hosts]
    from tasks.dispatch import provisioning

    node = provisioning.find(compute.tpu, slice_name(compute, lease_uri))
    return provisioning.hosts(node, compute.tpu, compute.ssh) if node and node.state == node.State.READY else []


def acquire(compute: Compute, lease_uri: str, on_event: OnEvent) -> list[Host]:
    if not compute.tpu:
        return find(compute)
    from tasks.dispatch import provisioning

    name = slice_name(compute, lease_uri)
    if compute.target == "tpu":
        node = provisioning.obtain(compute.tpu, compute.ssh, name, lease_uri, on_event)
    elif not (node := provisioning.find(compute.tpu, name)):  # type: ignore[assignment]
        raise BadInput(f"compute.tpu: there is no {name} in {', '.join(compute.tpu.zone)}; `podtune pod up` makes one")
    elif node.state in provisioning.LOST:
        raise Stopped(f"{name} is {node.state.name}. Bring it back, and the same command resumes")
    elif node.state != node.State.READY:
        raise HostFailure(f"{name} is {node.state.name}")
    return provisioning.hosts(node, compute.tpu, compute.ssh)


def delete(compute: Compute, lease_uri: str = "") -> list[str]:
    """Delete the slice, in whichever zone it is, if podtune created it."""
    from tasks.dispatch import cloud, provisioning

    assert compute.tpu
    return [
        path for path in provisioning.paths(compute.tpu, slice_name(compute, lease_uri)).values() if cloud.delete(path)
    ]
