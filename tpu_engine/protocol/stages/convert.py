"""The convert stage writes a model's weights as Orbax arrays, once for each content."""

from typing import Literal, TypedDict

from pydantic import BaseModel

from tpu_engine.protocol.job import Job
from tpu_engine.storage import runs, store


class SourceVersion(BaseModel):
    """This records what a model's source was when the orchestrator pinned it."""

    digest: str
    stamp: str  # If a host finds the same stamp, it need not read the files to know their digest.


class ConvertResult(TypedDict):
    dtype: str


class ConvertJob(Job[ConvertResult]):
    """This job converts the recipe's `model` into the folder `converted`."""

    stage: Literal["convert"] = "convert"
    converted: str
    source: SourceVersion | None = None  # The job is refused if it finds another version.

    @property
    def output_folder(self) -> str:
        return self.converted

    def finished(self) -> ConvertResult | None:
        manifest = store.sealed(self.converted, runs.FORMAT)
        return ConvertResult(dtype=manifest["dtype"]) if manifest else None
