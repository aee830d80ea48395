"""The upload stage sends an export's weights from the hosts to the Hub, ahead of the commit that publishes them."""

from typing import Literal

from pydantic import BaseModel

from tpu_engine.protocol.events import StageResult
from tpu_engine.protocol.job import Job


class Blob(BaseModel):
    """A blob is a file of an export's weights that goes to the Hub."""

    name: str  # This is its path in the repository.
    uri: str
    size: int
    receipts: str  # Whoever has uploaded the file leaves a receipt in this folder, which stays until the commit.
    sha256: str | None = None
    sha256_note: str = ""  # If the export recorded no hash, the first to compute it leaves it in this file.


class UploadJob(Job[StageResult]):
    """This job uploads files to a repository, each host taking a share. Its result is empty."""

    stage: Literal["upload"] = "upload"
    repo: str
    blobs: list[Blob]
