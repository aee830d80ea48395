"""What `podtune pod` does to a set of hosts."""

import base64
import shlex
import subprocess
from collections.abc import Callable
from typing import Any

import yaml
from pydantic import ValidationError

from tasks.dispatch import pod_config
from tasks.dispatch.bootstrap import Agent, set_up
from tasks.dispatch.connection import Host, on_all
from tasks.dispatch.follow import RemoteRank
from tasks.dispatch.gang import OnEvent
from tasks.dispatch.tokens import redacted
from tpu_engine import store
from tpu_engine.errors import BadInput, HostFailure
from tpu_engine.recipe.compute import Compute
from tpu_engine.recipe.loading import assign, explain, parse_yaml

Show = Callable[[str, str], None]  # Takes a host's name and a line.
# The script comes on stdin. If the connection closes before it ends, all that it started is ended.
RUNNER = """
read -r script
PATH=${PODTUNE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/podtune}/env/bin:$PATH
exec 3<&0
(cat <&3; kill 0) >/dev/null 2>&1 &
watcher=$!
bash <(base64 -d <<<"$script") </dev/null 3<&-
code=$?
kill $watcher
exit $code
"""


def configure(changes: dict[str, Any]) -> dict[str, Any]:
    """Apply dotted `changes` to the saved pod. Naming hosts forgets the TPU, and the other way round."""
    path = pod_config.pod_file()
    saved = parse_yaml(path.read_bytes(), str(path)) if path.exists() else {}
    if not changes:
        return saved
    if any(key.startswith("tpu.") for key in changes):
        saved.pop("hosts", None)
        saved.setdefault("tpu", {}).setdefault("name", "podtune-pod")
    elif "hosts" in changes:
        saved.pop("tpu", None)
        saved.get("ssh", {}).pop("via", None)
    for key, value in changes.items():
        assign(saved, key, value)
    try:
        compute = Compute.model_validate({**saved, "target": "ssh"})
    except ValidationError as error:
        raise BadInput("\n".join(map(explain, error.errors()))) from None
    if not (compute.hosts or compute.tpu):
        raise BadInput("give --hosts, or --project and --zone")
    saved = compute.model_dump(mode="json", exclude_defaults=True)
    store.write_bytes(str(path), yaml.safe_dump(saved, sort_keys=False).encode())
    return saved


def slices(compute: Compute) -> list[dict[str, Any]]:
    """The slices that podtune created in the pod's zones, dead ones too, since those still count against the quota."""
    if not compute.tpu:
        return []
    from tasks.dispatch import cloud

    return [
        {
            "name": resource.name.rpartition("/")[2],
            "zone": zone,
            "type": resource.tpu.node_spec[0].node.accelerator_type,
            "state": resource.state.state.name,
            "made_for": cloud.purpose(resource),
        }
        for zone in compute.tpu.zone
        for resource in cloud.slices(cloud.location(compute.tpu, zone))
    ]


def named(compute: Compute, name: str | None) -> Compute:
    """With a slice's name filled in: the given one, or for `target: tpu` that of the only run that has a slice."""
    if name and not compute.tpu:
        raise BadInput("--name picks a TPU, and this pod is a list of hosts")
    if compute.tpu and not (name or compute.tpu.name):
        runs = [found["name"] for found in slices(compute) if found["made_for"] == "run"]
        name = runs[0] if len(runs) == 1 else None
    if not (name and compute.tpu):
        return compute
    return compute.model_copy(update={"target": "ssh", "tpu": compute.tpu.model_copy(update={"name": name})})


def slice_of(compute: Compute) -> str:
    if not compute.tpu:
        raise BadInput("this pod is a list of hosts, which podtune neither creates nor deletes")
    if not compute.tpu.name:
        raise BadInput("say which slice with --name; `podtune pod status` lists them")
    return compute.tpu.name


def up(compute: Compute, on_event: OnEvent) -> None:
    from tasks.dispatch.provisioning import obtain

    name = slice_of(compute)
    if not (compute.tpu and compute.tpu.type):
        raise BadInput("say what to create, as in `podtune pod configure --type v5e-16`")
    try:
        obtain(compute.tpu, compute.ssh, name, None, on_event)
    except KeyboardInterrupt:  # Left in the queue, the request could turn into a slice that nobody expects.
        if not pod_config.find(compute):
            pod_config.delete(compute)
        raise


def down(compute: Compute) -> list[str]:
    name = slice_of(compute)
    if not (deleted := pod_config.delete(compute)) and pod_config.find(compute):
        raise BadInput(f"podtune did not create {name}, so it will not delete it: `gcloud compute tpus tpu-vm delete`")
    return deleted


def hosts(compute: Compute) -> list[Host]:
    if not (found := pod_config.find(compute) if compute.hosts or slice_of(compute) else []):
        raise BadInput(f"{slice_of(compute)} is not up: see `podtune pod status` and `podtune pod up`")
    return found


def run(hosts: list[Host], script: str, show: Show) -> int:
    """The worst exit code; 255 is ssh's own."""

    def run_on(host: Host) -> int:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with host.connect(shlex.join(["bash", "-c", RUNNER]), **pipes) as ssh:
            assert ssh.stdin and ssh.stdout
            ssh.stdin.write(base64.b64encode(script.encode()) + b"\n")
            ssh.stdin.flush()
            for line in ssh.stdout:
                show(host.name, line.decode(errors="replace").rstrip("\n"))
            return code if (code := ssh.wait()) >= 0 else 255
        return 255  # It hung up before it had read the script.

    return max(on_all(hosts, run_on))


def status(compute: Compute, hosts: list[Host]) -> list[dict[str, Any]]:
    def describe(host: Host) -> dict[str, Any]:
        try:
            state = set_up(host, compute, install=False).ask("status")
        except (HostFailure, BadInput) as error:
            return {"host": host.name, "state": "unknown", "job": None, "problem": str(error)}
        busy = "stopping" if state.get("stopping") else "running"
        return {"host": host.name, "state": busy if state["running"] else "idle", "job": state.get("job")}

    return on_all(hosts, describe)


def logs(agents: list[Agent], follow: bool, show: Show) -> None:
    """Of each host's newest job."""

    def read(agent: Agent) -> None:
        if not (attempt := agent.ask("status").get("attempt")):
            return show(agent.host.name, "no job has run here")
        for event in RemoteRank(agent, attempt, "watch" if follow else "read").events():
            fields = " ".join(f"{key}={value}" for key, value in event.items() if key != "event")
            if (
                line := event["message"]
                if event["event"] in ("output", "log")
                else fields and f"{event['event']}: {fields}"
            ):
                show(agent.host.name, redacted(line))

    on_all(agents, read)
