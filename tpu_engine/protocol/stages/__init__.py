"""Each stage that runs as a job has a file here, with its job, its result, and the test of whether it is done."""

from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from tpu_engine.protocol.job import Job
from tpu_engine.protocol.stages.convert import ConvertJob
from tpu_engine.protocol.stages.evaluate import EvaluateJob
from tpu_engine.protocol.stages.export import ExportJob
from tpu_engine.protocol.stages.generate import GradeJob, SampleJob
from tpu_engine.protocol.stages.plan import BenchJob, DevicesJob, PlanJob
from tpu_engine.protocol.stages.train import TrainJob
from tpu_engine.protocol.stages.upload import UploadJob

AnyJob = (
    ConvertJob | DevicesJob | PlanJob | BenchJob | SampleJob | GradeJob | TrainJob | ExportJob | EvaluateJob | UploadJob
)


def parse_job(text: str | bytes) -> Job[Any]:
    """Read a job of any stage from its JSON."""
    return TypeAdapter(Annotated[AnyJob, Field(discriminator="stage")]).validate_json(text)
