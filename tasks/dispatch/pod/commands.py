"""The commands of `podtune pod` call these functions to create, list, use and delete a set of hosts."""

import base64
import shlex
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tasks.dispatch.findings import act_on
from tasks.dispatch.launch.agents import Agent
from tasks.dispatch.launch.bootstrap import set_up
from tasks.dispatch.launch.connection import SSH_FAILED, Host, on_all
from tasks.dispatch.launch.follow import RemoteRank
from tasks.dispatch.targets import target_for
from tpu_engine.errors import BadInput, HostFailure
from tpu_engine.protocol.events import Event, LogEvent, OnEvent, OutputEvent
from tpu_engine.recipe.compute import Compute
from tpu_engine.recipe.credentials import redacted
from tpu_engine.worker.messages import FollowMode

Show = Callable[[str, str], None]  # It takes a host's name and a line.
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


@dataclass(frozen=True)
class SliceSummary:
    name: str
    zone: str
    type: str
    state: str
    made_for: str | None


@dataclass(frozen=True)
class HostSummary:
    host: str
    state: Literal["idle", "running", "stopping", "unknown"]
    job: str | None


@dataclass(frozen=True)
class UnknownHostSummary(HostSummary):
    problem: str


def slices(compute: Compute) -> list[SliceSummary]:
    """List the slices that podtune created in the pod's zones.

    Dead ones count against the quota, so they are listed too.
    """
    tpu = compute.cloud_tpu
    if not tpu:
        return []
    from tasks.dispatch.targets.cloud_tpu import api

    return [
        SliceSummary(
            name=resource.name.rpartition("/")[2],
            zone=zone,
            type=resource.tpu.node_spec[0].node.accelerator_type,
            state=resource.state.state.name,
            made_for=api.purpose(resource),
        )
        for zone in tpu.zone
        for resource in api.slices(api.location(tpu, zone))
    ]


def named(compute: Compute, name: str | None) -> Compute:
    """Return `compute` with a slice's name: the given one, or for `target: tpu` that of the only run with a slice."""
    tpu = compute.cloud_tpu
    if name and not tpu:
        raise BadInput("--name picks a Cloud TPU, and this pod is none")
    if tpu and not (name or tpu.name):
        runs = [found.name for found in slices(compute) if found.made_for == "run"]
        name = runs[0] if len(runs) == 1 else None
    if not (name and tpu):
        return compute
    return compute.model_copy(update={"target": "ssh", "tpu": tpu.model_copy(update={"name": name})})


def slice_of(compute: Compute) -> str:
    """Return the name of the pod's slice, or say why it has none."""
    tpu = compute.cloud_tpu
    if compute.hosts:
        raise BadInput("this pod is a list of hosts, which podtune neither creates nor deletes")
    if not tpu:
        raise BadInput("on GKE, a slice is there only while a run is: `kubectl get jobs` lists them")
    if not tpu.name:
        raise BadInput("say which slice with --name; `podtune pod status` lists them")
    return tpu.name


def up(compute: Compute, on_event: OnEvent) -> None:
    """Create the pod's slice, and wait until it is ready."""
    from tasks.dispatch.targets.cloud_tpu import provisioning
    from tasks.dispatch.targets.cloud_tpu.checks import examine_project
    from tasks.dispatch.targets.cloud_tpu.queue import SliceQueue

    name = slice_of(compute)
    if not (compute.tpu and compute.tpu.type):
        raise BadInput("say what to create, as in `podtune pod configure --type v5e-16`")
    act_on(examine_project(compute, name, is_for_run=False), on_event)
    try:
        SliceQueue(compute, name, None, on_event).obtain(compute.tpu.wait)
    except KeyboardInterrupt:  # Left in the queue, the request could turn into a slice that nobody expects.
        if not target_for(compute).find():
            provisioning.delete(compute.tpu, name)
        raise


def down(compute: Compute) -> list[str]:
    """Delete the pod's slice, and return what was deleted."""
    from tasks.dispatch.targets.cloud_tpu import provisioning

    name = slice_of(compute)
    assert compute.tpu
    deleted = provisioning.delete(compute.tpu, name)
    if not deleted and target_for(compute).find():
        raise BadInput(f"podtune did not create {name}, so it will not delete it: `gcloud compute tpus tpu-vm delete`")
    return deleted


def hosts(compute: Compute) -> list[Host]:
    """Return the pod's hosts, which must be up."""
    found = target_for(compute).find()
    if not found:
        raise BadInput(f"{slice_of(compute)} is not up: see `podtune pod status` and `podtune pod up`")
    return found


def run(hosts: list[Host], script: str, show: Show) -> int:
    """Run a script on every host, and return the worst exit code; 255 is ssh's own."""

    def run_on(host: Host) -> int:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with host.connect(shlex.join(["bash", "-c", RUNNER]), **pipes) as ssh:
            assert ssh.stdin and ssh.stdout
            ssh.stdin.write(base64.b64encode(script.encode()) + b"\n")
            ssh.stdin.flush()
            for line in ssh.stdout:
                show(host.name, line.decode(errors="replace").rstrip("\n"))
            code = ssh.wait()
            return code if code >= 0 else SSH_FAILED
        return SSH_FAILED  # It hung up before it had read the script.

    return max(on_all(hosts, run_on))


def status(compute: Compute) -> list[HostSummary]:
    """Describe what each host that is up is doing."""

    def describe(host: Host) -> HostSummary:
        try:
            found = set_up(host, compute, install=False).status()
        except (HostFailure, BadInput) as error:
            return UnknownHostSummary(host.name, "unknown", None, str(error))
        if found.waiting or not found.running:
            return HostSummary(host.name, "idle", found.job)
        return HostSummary(host.name, "stopping" if found.stopping else "running", found.job)

    return on_all(target_for(compute).find(), describe)


def logs(agents: list[Agent], follow: bool, show: Show) -> None:
    """Show the log of each host's newest process, with all the jobs that it has done."""

    def read(agent: Agent) -> None:
        attempt = agent.status().attempt
        if not attempt:
            show(agent.host.name, "no job has run here")
            return
        for event in RemoteRank(agent, attempt, FollowMode.WATCH if follow else FollowMode.READ).events():
            if line := _as_line(event):
                show(agent.host.name, redacted(line, agent.secrets))

    on_all(agents, read)


def _as_line(event: Event) -> str:
    if isinstance(event, OutputEvent | LogEvent):
        return event.message
    fields = event.model_dump(exclude={"event"}, exclude_defaults=True)
    return f"{event.event}: " + " ".join(f"{key}={value}" for key, value in fields.items())
