"""These jobs come before training. They count the devices, plan the memory and time a step."""

from typing import Any, ClassVar, Literal, TypedDict

from pydantic import BaseModel

from tpu_engine.protocol.events import StageResult
from tpu_engine.protocol.job import Job
from tpu_engine.recipe.compute import Mesh


class DeviceCount(TypedDict):
    devices: int


class DevicesJob(Job[DeviceCount]):
    """This job counts the devices of the recipe's target."""

    stage: Literal["devices"] = "devices"


class PlanRequest(BaseModel):
    """A request names the models to plan for, and the slice that they must fit."""

    tpu: str  # This is a slice's type, such as v5e-16, or a host of GPUs. A bench takes the devices that it finds.
    config: dict[str, Any]  # This is the config of the model to train.
    resident: list[dict[str, Any]] = []  # These are the configs of the other models that stay on the chips.
    mesh: Mesh | None = None  # None lets the plan choose.
    reference: dict[str, Any] | None = None  # This is the config of a reference that is another model.
    hlo: str | None = None  # The programs' text goes to this folder.
    compile: bool = True  # It is False where the compiler is not installed.
    lower: bool = False  # Programs can be lowered for a TPU without it. With neither, the plan is arithmetic alone.


class PlanJob(Job[StageResult]):
    """This job finds whether the run fits a slice. Its result is a `Plan`, as JSON."""

    stage: Literal["plan"] = "plan"
    plan: PlanRequest
    train_data: str | None = None  # Without it, rows are taken to be full.


class BenchJob(Job[StageResult]):
    """This job times the training step under the likeliest settings. Its result is a `BenchResult`, as JSON."""

    takes_steps: ClassVar[bool] = True

    stage: Literal["bench"] = "bench"
    plan: PlanRequest
    train_data: str

    def prepared_folders(self) -> list[str]:
        return [self.train_data]
