"""The recipe's `compute` section: where the work runs. Nothing here changes the weights."""

import math
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PositiveInt, model_validator

from tpu_engine.errors import BadInput
from tpu_engine.recipe.section import Duration, Section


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


class Compute(Section):
    target: Literal["local"] = "local"
    mesh: Annotated[Mesh, BeforeValidator(lambda value: {} if value == "auto" else value)] = Mesh()
    processes: PositiveInt = 1
    devices_per_process: PositiveInt | None = None
    platform: Literal["auto", "tpu", "cuda", "cpu"] = "auto"
    max_silence: Duration = 3600

    def wanted_platform(self) -> str:
        """What the job must run on; `auto` is whatever the machine has."""
        return "cpu" if self.processes > 1 or self.devices_per_process else self.platform
