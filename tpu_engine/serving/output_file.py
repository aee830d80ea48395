"""The output of `podtune generate` only ever grows. A hidden file beside it says what it was begun with."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tpu_engine.data.layouts.generated_answers import ANSWER
from tpu_engine.data.record import Row
from tpu_engine.errors import BadInput
from tpu_engine.storage import store
from tpu_engine.storage.json_lines import as_line, plain_json

REMEDY = "Choose another file for --output, or delete it"


def hidden_beside(output: str, suffix: str) -> str:
    folder, _, name = output.rpartition("/")
    return f"{folder}/.{name}.{suffix}"


class OutputFile:
    """A local output is written in place. One in a bucket is written here, and goes up when the block ends well."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self.path = Path(uri)
        self.settings_uri = hidden_beside(uri, "settings")
        self.held = contextlib.ExitStack()
        self.has_grown = False

    def __enter__(self) -> "OutputFile":
        if store.is_local(self.uri):
            self._check_writable()
            return self
        if self.uri.count("/") < 3 or store.filesystem(self.uri).isdir(self.uri):
            raise BadInput(f"--output is a file, and {self.uri} is a folder")
        self.path = Path(self.held.enter_context(tempfile.TemporaryDirectory(dir=store.cache_dir("scratch"))), "output")
        if store.exists(self.uri):
            store.filesystem(self.uri).get_file(self.uri, str(self.path))
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with self.held:
            if self.has_grown and error_type is None and not store.is_local(self.uri):
                store.filesystem(self.uri).put_file(str(self.path), self.uri)

    def resume(self, settings: dict[str, Any], rows: Iterator[Row], source: str) -> int:
        """Count the rows that are answered. A last line that a kill cut short is removed, and nothing else ever is."""
        if not self.path.exists() or not self.path.stat().st_size:
            return 0
        self._check_same(settings)
        count = 0
        size = 0
        with self.path.open("rb") as file:
            for line in file:
                row = next(rows, None)
                start = None if row is None else as_line(plain_json(row | {ANSWER: ""})).removesuffix(b'"}\n')
                if not (start and (line.startswith(start) or start.startswith(line))):
                    raise BadInput(f"line {count + 1} of {self.uri} does not answer that row of {source}. {REMEDY}")
                if line.endswith(b"\n"):
                    count += 1
                    size += len(line)
        if size == self.path.stat().st_size:
            return count
        if _is_whole(line):  # An editor may have saved it so, with the user's corrections.
            with self.path.open("ab") as appended:
                appended.write(b"\n")
            return count + 1
        os.truncate(self.path, size)
        return count

    def append(self, settings: dict[str, Any], rows: Iterable[Row]) -> None:
        store.write_json(self.settings_uri, settings)
        self.has_grown = True
        with self.path.open("ab") as file:
            for row in rows:
                file.write(as_line(plain_json(row)))
                file.flush()

    def _check_writable(self) -> None:
        if self.path.is_dir():
            raise BadInput(f"--output is a file, and {self.uri} is a folder")
        if not os.access(self.path if self.path.exists() else self.path.parent, os.W_OK):
            raise BadInput(f"--output: {self.path.parent} is missing, or you may not write {self.path.name} there")

    def _check_same(self, settings: dict[str, Any]) -> None:
        try:
            earlier = store.read_json(self.settings_uri)
        except (FileNotFoundError, ValueError):
            raise BadInput(f"{self.uri} exists, and `podtune generate` did not write it. {REMEDY}") from None
        if "model_digest" not in earlier:
            raise BadInput(f"{self.uri} was begun by a release that did not note which model answered. {REMEDY}")
        changed = [key for key, value in settings.items() if earlier.get(key) != value]
        if changed == ["model_digest"]:
            named = " with ".join(filter(None, [settings["model"], settings["adapter"]]))
            raise BadInput(f"{self.uri} was begun with another model: {named} has changed since. {REMEDY}")
        if changed:
            stated = ", ".join(f"{key} {earlier.get(key)}" for key in changed if key != "model_digest")
            raise BadInput(f"{self.uri} was begun with {stated}. {REMEDY}")


def _is_whole(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True
