"""Writes and deletes that happen only if a file is still as it was read, for records that machines compete for.

Cloud Storage decides this itself (`ifGenerationMatch`). In a local folder the check and the change are two steps, so
the caller holds a file lock.
"""

import os
from dataclasses import dataclass

from tpu_engine.storage import store

ABSENT = 0
"""A file that is not there has this generation."""


class Conflict(Exception):
    """The file has changed since it was read."""


@dataclass(frozen=True)
class Version:
    content: bytes | None
    generation: int


def read(uri: str) -> Version:
    """Read a file with its generation. If it changes meanwhile, the generation is the older one, so a write fails."""
    generation = _generation(uri)
    try:
        return Version(None if generation == ABSENT else store.read_bytes(uri), generation)
    except FileNotFoundError:
        return Version(None, ABSENT)


def write(uri: str, content: bytes, generation: int) -> None:
    """Replace the file of this generation, or create an `ABSENT` one. Otherwise raise `Conflict`."""
    if store.is_local(uri):
        _expect(uri, generation)
        store.write_bytes(uri, content)
        return
    from gcsfs.retry import GenerationMismatchError

    try:
        store.filesystem(uri).pipe_file(uri, content, if_generation_match=generation)
    except (FileExistsError, GenerationMismatchError):
        raise Conflict(uri) from None


def remove(uri: str, generation: int) -> None:
    """Delete the file of this generation, if it is still there. Raise `Conflict` if another has taken its place."""
    try:
        if store.is_local(uri):
            if os.path.exists(uri):
                _expect(uri, generation)
                os.remove(uri)
        else:  # gcsfs has no method for it.
            store.filesystem(uri).call("DELETE", "b/{}/o/{}", *_bucket_and_name(uri), ifGenerationMatch=generation)
    except FileExistsError:
        raise Conflict(uri) from None
    except FileNotFoundError:
        pass


def _generation(uri: str) -> int:
    try:
        if store.is_local(uri):
            return os.stat(uri).st_mtime_ns
        found = store.filesystem(uri).call("GET", "b/{}/o/{}", *_bucket_and_name(uri), json_out=True)
    except FileNotFoundError:
        return ABSENT
    return int(found["generation"])


def _expect(uri: str, generation: int) -> None:
    if _generation(uri) != generation:
        raise Conflict(uri)


def _bucket_and_name(uri: str) -> list[str]:
    return uri.removeprefix("gs://").split("/", 1)
