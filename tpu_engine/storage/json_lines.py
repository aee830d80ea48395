"""JSON Lines files in a store are written and read here a line at a time, so that their size costs no memory."""

import base64
import contextlib
import json
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tpu_engine.storage import store


def as_line(value: Any) -> bytes:
    """Return a value as one line. Half of a character is written as JSON's escape for it."""
    return json.dumps(value, ensure_ascii=False, default=str).encode(errors="backslashreplace") + b"\n"


def plain_json(value: Any) -> Any:
    """Make a user's value fit for any reader of JSON, with null for each number that it lacks, and bytes in base64."""
    if isinstance(value, dict):
        return {key: plain_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_json(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextlib.contextmanager
def writing_lines(uri: str) -> Iterator[Callable[[Any], object]]:
    """Yield a function that adds a line. The file appears when the block ends without an error."""
    with store.writing(uri) as path, path.open("wb") as file:
        yield lambda value: file.write(as_line(value))


def write_lines(uri: str, values: Iterable[Any]) -> None:
    with writing_lines(uri) as write:
        for value in values:
            write(value)


def read_lines(uri: str) -> Iterator[Any]:
    with store.filesystem(uri).open(uri, "rb") as file:
        for line in file:
            try:
                yield json.loads(line)
            except ValueError:
                raise store.DamagedFile(f"{uri} is damaged") from None
