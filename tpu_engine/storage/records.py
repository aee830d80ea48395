"""A stage leaves a record in its run's folder, which says that it is done, from what, and which files it wrote."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from tpu_engine.storage import runs, store


class StageRecord(BaseModel):
    format: int = runs.FORMAT
    inputs: str
    """This is a digest of the settings that the stage followed."""
    read: str | None = None
    """This identifies what the stage read: the trained weights for an export, and the export for an evaluation."""
    result: dict[str, Any]
    outputs: dict[str, dict[str, int]] = {}
    """For each folder that it wrote, this has the size of each file."""
    digests: dict[str, dict[str, str]] = {}
    """The digests of those files are listed by path, under the kind of store that can check them."""
    sha256: dict[str, str] = {}
    """An export lists its files' SHA-256s by path, so that a commit to the Hub need not read the files."""

    def files(self) -> dict[str, int]:
        """Return the size of each output, by its path in the run."""
        return {f"{folder}/{name}": size for folder, sizes in self.outputs.items() for name, size in sizes.items()}


def record_path(folder: str, stage: str) -> str:
    return store.join(folder, "stages", f"{stage}.json")


def save_record(folder: str, stage: str, record: StageRecord) -> None:
    store.write_json(record_path(folder, stage), record.model_dump())


def load_record(folder: str, stage: str) -> StageRecord | None:
    """Read a stage's record. If it is missing or damaged, return None, so that the stage is done again."""
    try:
        return store.read_stored(record_path(folder, stage), StageRecord, runs.FORMAT)
    except (FileNotFoundError, NotADirectoryError, store.DamagedFile):
        return None


def remember(folder: str, stage: str, inputs: Any, result: Mapping[str, object]) -> None:
    """Note the result of a stage that writes no files."""
    save_record(folder, stage, StageRecord(inputs=store.digest(inputs), result=dict(result)))


def recall(folder: str, stage: str, inputs: Any) -> Any:
    """Return the result that `remember` noted, if it was for these inputs, and otherwise None."""
    record = load_record(folder, stage)
    return record.result if record and record.inputs == store.digest(inputs) else None


def list_outputs(folder: str, names: list[str]) -> dict[str, dict[str, int]]:
    return {name: store.files(store.join(folder, name)) for name in names}


def damage(folder: str, record: StageRecord, suffix: str = "") -> str | None:
    """Describe what is wrong with the record's files that end in `suffix`, or return None if they are as written."""
    listings = {name: store.listing(store.join(folder, name)) for name in record.outputs}
    present = {f"{name}/{path}": file for name, listing in listings.items() for path, file in listing.items()}
    digests = record.digests.get(store.kind(folder), {})
    for path, size in record.files().items():
        uri = store.join(folder, path)
        if not path.endswith(suffix):
            continue
        if path not in present:
            return f"{uri} is missing"
        if present[path].size != size:
            return f"{uri} has {present[path].size:,} bytes, and was written with {size:,}"
        if path in digests and (present[path].digest or store.file_digest(uri)) != digests[path]:
            return f"{uri} has changed since it was written"
    return None
