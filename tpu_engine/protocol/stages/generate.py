"""The generate stage has two jobs: one samples answers to a file of prompts, and the other grades those."""

from typing import Literal

from pydantic import BaseModel

from tpu_engine.protocol.events import StageResult
from tpu_engine.protocol.job import Job, Wheels
from tpu_engine.storage import store

FORMAT = 1


class PromptFile(BaseModel):
    """Each line of such a file is a `NumberedPrompt`."""

    uri: str
    digest: str
    count: int
    longest: int  # No prompt has more tokens.
    largest_image: int = 0  # No image has more tokens.


class Draws(BaseModel):
    """These settings decide which answers a model gives to a prompt."""

    samples: int
    max_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float
    seed: int


class SampleJob(Job[StageResult]):
    """This job has the recipe's model answer the prompts, into `folder`. Its result is empty."""

    stage: Literal["sample"] = "sample"
    converted: str
    prompts: PromptFile
    draws: Draws
    folder: str
    batch_size: int | None = None  # So many answers are written at once. With None, the devices decide.

    @property
    def output_folder(self) -> str:
        return self.folder

    def finished(self) -> StageResult | None:
        return {} if store.sealed(self.folder, FORMAT) else None


class GradeJob(Job[StageResult]):
    """This job grades each part of the samples into a file of its name in `folder`. Its result is empty."""

    stage: Literal["grade"] = "grade"
    graders: list[str]
    questions: str  # This file has what the graders are told of each prompt.
    samples: str
    folder: str
    wheels: Wheels = {}

    @property
    def output_folder(self) -> str:
        return self.folder

    def finished(self) -> StageResult | None:
        parts = store.files(self.samples).keys() - {store.MANIFEST}
        return {} if parts <= store.files(self.folder).keys() else None
