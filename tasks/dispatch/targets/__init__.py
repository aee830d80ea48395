"""A target is a kind of place where jobs run. Each is registered here under its name in `compute.target`."""

from tasks.dispatch.targets.cloud_tpu.target import CloudTpuTarget
from tasks.dispatch.targets.gke.target import GkeTarget
from tasks.dispatch.targets.local import LocalTarget
from tasks.dispatch.targets.protocol import Target
from tasks.dispatch.targets.ssh import SshTarget
from tpu_engine.recipe.compute import Compute

TARGETS: dict[str, type[Target]] = {"local": LocalTarget, "ssh": SshTarget, "tpu": CloudTpuTarget, "gke": GkeTarget}


def target_for(compute: Compute, lease_uri: str = "") -> Target:
    """Make the target that `compute` names. `podtune pod` has no run, and gives no lease."""
    kind = TARGETS[compute.target]
    return kind(kind.resolve(compute), lease_uri)
