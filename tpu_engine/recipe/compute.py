"""The recipe's `compute` section: where the work runs. Nothing here changes the weights."""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from tpu_engine.errors import BadInput
from tpu_engine.recipe.section import Auto, Duration, Location, Section

Listed = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
CloudName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.:_-]*$")]
Destination = Annotated[str, Field(pattern=r"^[^\s-]\S*$")]


class Mesh(Section):
    """Devices along each axis; one axis may be -1, which takes the devices that are left."""

    dp: int = 1
    fsdp: int = -1
    tp: int = 1
    sp: int = 1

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
    """A Cloud TPU slice: one to create, or, by `name`, one that exists."""

    project: CloudName
    zone: Annotated[list[CloudName], Listed, Field(min_length=1)]
    name: CloudName | None = None
    type: Annotated[str, Field(pattern=r"^v\d[a-z]*-\d+$")] | None = None
    capacity: Literal["spot", "on-demand", "reserved"] = "spot"
    reservation: CloudName | None = None
    runtime: str | None = None
    wait: Duration = 3600
    network: str | None = None
    subnetwork: str | None = None
    service_account: str | None = None

    @model_validator(mode="after")
    def _reserved(self) -> "Tpu":
        if self.reservation and self.capacity != "reserved":
            raise ValueError("a reservation needs capacity: reserved")
        return self

    def devices(self) -> int | None:
        """As JAX counts them. The names of v4 and v5p slices count cores, and a chip's two cores are one device."""
        generation, _, size = (self.type or "").partition("-")
        return int(size) // (2 if generation in ("v4", "v5p") else 1) if size else None


class Ssh(Section):
    via: Literal["direct", "internal", "gcloud", "iap"] = "direct"
    user: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] | None = None
    key: Location | None = None
    config: Location | None = None


class Compute(Section):
    target: Literal["local", "ssh", "tpu"] = "local"
    mesh: Annotated[Mesh | None, Auto] = None
    platform: Literal["auto", "tpu", "cuda", "cpu"] = "auto"
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], str] = Field(default={})
    max_silence: Duration = 3600
    processes: PositiveInt = 1
    devices_per_process: PositiveInt | None = None
    hosts: Annotated[list[Destination], Listed] = Field(default=[])
    tpu: Tpu | None = None
    ssh: Ssh = Ssh()
    python: str | None = None
    coordinator: Destination | None = None
    restarts: NonNegativeInt = 8
    orphan_timeout: Duration = 1800

    @model_validator(mode="after")
    def _consistent(self) -> "Compute":
        is_rehearsal = self.processes > 1 or self.devices_per_process
        secret = next((name for name in self.env if re.search("(TOKEN|KEY|SECRET|PASSWORD)$", name.upper())), None)
        creates, tpu = self.target == "tpu", self.tpu
        problems = {
            "processes and devices_per_process are for target: local": is_rehearsal and self.target != "local",
            "processes and devices_per_process rehearse on the CPU": is_rehearsal and self.platform in ("tpu", "cuda"),
            f"env.{secret} would be stored with the run; set tokens in the environment or in a Secret block": secret,
            "hosts lists a host twice": len(set(self.hosts)) < len(self.hosts),
            "give hosts or tpu, not both": self.hosts and self.tpu,
            f"ssh.via: {self.ssh.via} is for a TPU, not for listed hosts": self.hosts and self.ssh.via != "direct",
            # Left at its default, the target would put a run that is meant for a TPU on this machine.
            "hosts and tpu need a target: ssh or tpu": (self.hosts or tpu) and "target" not in self.model_fields_set,
            "target: tpu needs tpu.project, tpu.zone and tpu.type": creates and not (tpu and tpu.type),
            "target: tpu names its own slice; for one that exists, use target: ssh": creates and tpu and tpu.name,
            "target: ssh needs tpu.name": self.target == "ssh" and self.tpu and not self.tpu.name,
        }
        if found := [problem for problem, applies in problems.items() if applies]:
            raise ValueError(found[0])
        return self

    def wanted_platform(self) -> str:
        """What the job must run on; `auto` is whatever the machine has."""
        if self.processes > 1 or self.devices_per_process:
            return "cpu"
        return "tpu" if self.platform == "auto" and self.tpu and self.target != "local" else self.platform
