"""The recipe's `compute` section says where the work runs. Nothing here changes the weights."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationInfo, field_validator, model_validator

from tpu_engine.errors import BadInput
from tpu_engine.recipe.credentials import SecretName, secret_of_variable
from tpu_engine.recipe.packages import Package
from tpu_engine.recipe.section import Auto, Duration, Listed, Location, Section

CloudName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.:_-]*$")]
KubernetesName = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$")]
Destination = Annotated[str, Field(pattern=r"^[^\s-]\S*$")]
STORED = {"is_stored": True}
"""What podtune stored is validated in this context. It must open, so a secret in it is left out and not refused."""


class Mesh(Section):
    """Devices along each axis. One axis may be -1, which takes the devices that are left."""

    dp: int = 1
    """Data parallelism: each has a copy of the weights."""
    fsdp: int = -1
    """Data parallelism with sharded weights. Left out, it is 1 if another axis is -1."""
    tp: int = 1
    """Tensor parallelism."""
    sp: int = 1
    """Sequence parallelism."""

    @model_validator(mode="before")
    @classmethod
    def _fsdp_yields(cls, values: Any) -> Any:
        return {"fsdp": 1, **values} if isinstance(values, dict) and -1 in values.values() else values

    @model_validator(mode="after")
    def _sizes(self) -> "Mesh":
        sizes = list(self.model_dump().values())
        if sizes.count(-1) > 1 or any(size < 1 and size != -1 for size in sizes):
            raise ValueError("each axis is 1 or more, and at most one is -1")
        return self

    def sizes(self, devices: int) -> dict[str, int]:
        asked = self.model_dump()
        fixed = math.prod(size for size in asked.values() if size > 0)
        sizes = {axis: size if size > 0 else devices // fixed for axis, size in asked.items()}
        if math.prod(sizes.values()) != devices:
            raise BadInput(f"compute.mesh {asked} does not divide the {devices} device(s) of this target")
        return sizes


class Tpu(Section):
    """A TPU slice: one to create, or, by `name`, one that exists.

    `target: gke` reads `type`, `capacity`, `reservation`, `wait` and `resume_wait`. With `hosts`, give `type` alone.
    """

    project: CloudName | None = None
    """The Google Cloud project, which a Cloud TPU needs."""
    zone: Annotated[list[CloudName], Listed] = Field(default=[])
    """One zone, or a list to try in order, which a Cloud TPU needs."""
    name: CloudName | None = None
    """For `target: ssh`: the TPU that exists."""
    type: Annotated[str, Field(pattern=r"^(v|tpu)\d[a-z]*-\d{1,6}$")] | None = None
    """Such as `v4-32`, `v5e-16`, `v6e-8` or `tpu7x-8`. With it, a job that does not fit is refused before a slice is
    requested."""
    capacity: Literal["spot", "on-demand", "reserved", "flex-start"] = "spot"
    """The kind of capacity to ask for. `flex-start` is for `target: gke`."""
    reservation: CloudName | None = None
    """With `capacity: reserved`, a reservation's name; absent, any. `target: gke` needs the name."""
    runtime: str | None = None
    """The VM image. Absent, `v2-alpha-tpuv5-lite` for v5e, `v2-alpha-tpuv5` for v5p, `v2-alpha-tpuv6e` for v6e, else
    `tpu-ubuntu2204-base`."""
    wait: Duration = 3600
    """How long a new run queues, shared equally among the zones. A slice that is being provisioned is waited for."""
    resume_wait: Duration = 86400
    """How long a run that has had a slice, or has a checkpoint, queues for the next. It keeps its place meanwhile."""
    network: str | None = None
    """For the slice's hosts; absent, the project's."""
    subnetwork: str | None = None
    """For the slice's hosts; absent, the project's."""
    service_account: str | None = None
    """For the slice's hosts; absent, the project's."""

    @model_validator(mode="after")
    def _reserved(self) -> "Tpu":
        if self.reservation and self.capacity != "reserved":
            raise ValueError("a reservation needs capacity: reserved")
        return self

    def devices(self) -> int | None:
        """Count the slice's devices as JAX does. The names of v4 and v5p slices count cores, two to a device."""
        generation, _, size = (self.type or "").partition("-")
        return int(size) // (2 if generation in ("v4", "v5p") else 1) if size else None

    def chips(self) -> int | None:
        """Count the slice's chips as they are billed. Only the names of v5e and v6e slices count chips, not cores."""
        generation, _, size = (self.type or "").partition("-")
        return int(size) // (1 if generation in ("v5e", "v5litepod", "v6e") else 2) if size else None


class Gke(Section):
    """The Kubernetes cluster of `target: gke`, and the pods of a run: see [gke.md](gke.md)."""

    context: str | None = None
    """A context of your kubeconfig, or `in-cluster` for the flow's own pod's account. Absent, the current context, or
    without one `in-cluster`."""
    namespace: KubernetesName | None = None
    """Absent, the context's."""
    service_account: KubernetesName = "podtune-worker"
    """The pods' Kubernetes service account, which must be able to read and write the store."""
    image: str | None = None
    """Absent, the stock `python:3.N-slim` of this machine's Python version. For an image that has the libraries, also
    set `compute.python`."""
    chips_per_host: PositiveInt | None = None
    """Absent, 4, but `v5e-8` and `v6e-8` are one host of 8. Set 4 for a node pool that has those on two hosts."""
    requests: dict[str, str] = Field(default={})
    """More resource requests for each pod, such as `{memory: 200Gi, ephemeral-storage: 40Gi}`. Without the
    latter, podtune asks for [what the run will write](gke.md#the-disk)."""
    node_selector: dict[str, str] = Field(default={})
    """More labels that the nodes must have, such as a zone, a node pool or a placement policy."""
    labels: dict[str, str] = Field(default={})
    """More labels for the Job and its pods."""


class Ssh(Section):
    """How the hosts are reached. What is absent is left to ssh."""

    via: Literal["direct", "internal", "gcloud", "iap"] = "direct"
    """See [tpu.md](tpu.md#reaching-the-hosts)."""
    user: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] | None = None
    """The login. For a TPU, it defaults to your local name."""
    key: Location | None = None
    """A private key file."""
    config: Location | None = None
    """A file to read in place of `~/.ssh/config`."""


class Compute(Section):
    """No key here changes the weights or a run's fingerprint, so a run can stop on one target and resume on another.

    Keys that belong to another target are checked and left unused, so `--set compute.target=local` rehearses a TPU
    recipe.
    """

    target: Literal["local", "ssh", "tpu", "gke"] = "local"
    """This machine, hosts that exist, or a Cloud TPU or GKE slice that is created for the run: see
    [tpu.md](tpu.md#targets)."""
    mesh: Annotated[Mesh | None, Auto] = None
    """Absent or `auto`, it is chosen by [the plan](planning.md), or without one puts all devices on `fsdp`."""
    platform: Literal["auto", "tpu", "cuda", "cpu"] = "auto"
    """`tpu`, `cuda` or `cpu` makes anything else an error. `auto` means `tpu` for a remote target with a `tpu` section,
    and otherwise what the machine has. Hosts with [GPUs](gpu.md) get their libraries only with `cuda`."""
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], str] = Field(default={})
    """Variables for the job, such as `LIBTPU_INIT_ARGS`. They are stored with the run, so a secret is refused: a name
    that ends in TOKEN, KEY, SECRET, PASSWORD or the like, or a value with a login, a password or a token in it."""
    secrets: Annotated[list[SecretName], Listed] = Field(default=[])
    """Names of variables that the hosts get, from the environment or from Secret blocks: `[JUDGE_API_KEY]`. Their
    values are [never stored](deployments.md#tokens-and-secrets)."""
    price: PositiveFloat | None = None
    """Dollars for a chip-hour. Plans and results then have `dollars` beside `chip_hours`."""
    max_silence: Duration = 3600
    """A job that prints nothing for this long is started again; one that is stopping is killed. Progress of a save or
    of any other long work counts. Raise it if `train.log_every` steps take longer."""
    processes: PositiveInt = 1
    """For `local`: CPU processes that stand for the hosts of a pod. A machine's chips or GPUs need only one."""
    devices_per_process: PositiveInt | None = None
    """For `local`: virtual CPU devices in each process."""
    hosts: Annotated[list[Destination], Listed] = Field(default=[])
    """For `ssh`: destinations, as ssh takes them."""
    tpu: Tpu | None = None
    """For remote targets: the slice."""
    gke: Gke = Gke()
    """For `gke`: the cluster."""
    ssh: Ssh = Ssh()
    """For `ssh` and `tpu`: how to log in."""
    python: str | None = None
    """For remote targets: a Python on the hosts that has the libraries, so that none are installed."""
    packages: Annotated[list[Package], Listed] = Field(default=[])
    """[More libraries for the hosts](tpu.md#what-a-host-gets), such as those that a reward function imports:
    `sympy==1.14.0`, `NAME @ URL`, or the path of a wheel. With `local` or `python`, they are only looked for."""
    coordinator: Destination | None = None
    """For remote targets: the first host's address as the others see it, with or without a port. Absent, the address
    on which its sshd was reached, or its pod's, and a free port."""
    restarts: NonNegativeInt = 8
    """For remote targets: how many restarts in a row may reach no new step, and no new piece of other work."""
    orphan_timeout: Duration = 1800
    """For remote targets: how long a job and its slice go on without an orchestrator, and so how long a host that is
    out of reach is called."""
    allow_orphaned_slice: bool = False
    """For `tpu`: go ahead though the project gives the hosts no right to delete their slice, which is then
    [billed if the flow is lost](stopping.md#if-the-flow-is-lost)."""

    @model_validator(mode="after")
    def _rehearsal_is_local(self) -> "Compute":
        if self.is_rehearsal and self.target != "local":
            raise ValueError("processes and devices_per_process are for target: local")
        if self.is_rehearsal and self.platform in ("tpu", "cuda"):
            raise ValueError("processes and devices_per_process rehearse on the CPU")
        return self

    @field_validator("env")
    @classmethod
    def _without_secrets(cls, env: dict[str, str], info: ValidationInfo) -> dict[str, str]:
        secrets = {name: kind for name, value in env.items() if (kind := secret_of_variable(name, value))}
        if secrets and info.context != STORED:
            name = min(secrets)
            raise ValueError(
                f"{name} holds {secrets[name]}, which would be stored with the run. Take it out, list its name in "
                "compute.secrets, and keep its value in the environment or in a Secret block"
            )
        return {name: value for name, value in env.items() if name not in secrets}

    @model_validator(mode="after")
    def _one_source_for_a_variable(self) -> "Compute":
        if both := self.env.keys() & self.secrets:
            raise ValueError(f"{min(both)} is in both env and secrets")
        return self

    @model_validator(mode="after")
    def _hosts_fit_the_target(self) -> "Compute":
        if len(set(self.hosts)) < len(self.hosts):
            raise ValueError("hosts lists a host twice")
        if self.hosts and self.tpu and set(self.tpu.model_dump(exclude_defaults=True)) != {"type"}:
            raise ValueError("give hosts or tpu, not both; beside hosts, tpu has only their type")
        if self.hosts and self.ssh.via != "direct":
            raise ValueError(f"ssh.via: {self.ssh.via} is for a TPU, not for listed hosts")
        # Left at its default, the target would put a run that is meant for a TPU on this machine.
        if (self.hosts or self.tpu or self.gke != Gke()) and "target" not in self.model_fields_set:
            raise ValueError("hosts, tpu and gke need a target: ssh, tpu or gke")
        return self

    @model_validator(mode="after")
    def _cloud_tpu_is_whole(self) -> "Compute":
        tpu = self.cloud_tpu
        if self.target == "tpu" and not (tpu and tpu.project and tpu.zone and tpu.type):
            raise ValueError("target: tpu needs tpu.project, tpu.zone and tpu.type")
        if not tpu:
            return self
        if not (tpu.project and tpu.zone):
            raise ValueError("a Cloud TPU needs tpu.project and tpu.zone")
        if self.target == "tpu" and tpu.name:
            raise ValueError("target: tpu names its own slice; for one that exists, use target: ssh")
        if self.target == "ssh" and not tpu.name:
            raise ValueError("target: ssh needs tpu.name")
        if tpu.type and not tpu.type.startswith("v"):
            raise ValueError(f"the Cloud TPU API has no {tpu.type}: use target: gke, or list its VMs in hosts")
        if tpu.capacity == "flex-start":
            raise ValueError("capacity: flex-start needs target: gke")
        return self

    @model_validator(mode="after")
    def _gke_slice_is_whole(self) -> "Compute":
        if self.target != "gke":
            return self
        if not (self.tpu and self.tpu.type):
            raise ValueError("target: gke needs tpu.type, such as v6e-16")
        if self.tpu.capacity == "reserved" and not self.tpu.reservation:
            raise ValueError("target: gke needs tpu.reservation for reserved capacity")
        return self

    @property
    def cloud_tpu(self) -> Tpu | None:
        """Return the slice, if the Cloud TPU API is to be asked about it."""
        return self.tpu if self.target in ("ssh", "tpu") and not self.hosts else None

    @property
    def is_rehearsal(self) -> bool:
        """Say whether CPU processes or virtual devices stand in for a pod."""
        return self.processes > 1 or self.devices_per_process is not None

    @property
    def is_for_hosts(self) -> bool:
        """Say whether the job runs on hosts, or here in their place: as a rehearsal, or with their keys left unused."""
        names_hosts = bool(self.hosts or self.tpu or self.gke != Gke())
        return self.target != "local" or self.is_rehearsal or names_hosts

    def has_same_hosts(self, other: "Compute") -> bool:
        """Say whether the two differ only in how the hosts are reached and used.

        A key not listed here chooses hosts.
        """
        of_the_job = ("mesh", "platform", "env", "price", "max_silence", "processes", "devices_per_process")
        of_the_launch = (
            "python",
            "packages",
            "ssh",
            "coordinator",
            "restarts",
            "orphan_timeout",
            "allow_orphaned_slice",
        )
        ignored: Any = dict.fromkeys(of_the_job + of_the_launch, True) | {"tpu": {"wait", "resume_wait"}}
        if self.target != "gke":  # A pod gets its secrets once, when it is made.
            ignored["secrets"] = True
        return self.model_dump(exclude=ignored) == other.model_dump(exclude=ignored)

    def wanted_platform(self) -> str:
        """Return the platform that the job must run on. `auto` is whatever the machine has."""
        if self.is_rehearsal:
            return "cpu"
        return "tpu" if self.platform == "auto" and self.tpu and self.target != "local" else self.platform
