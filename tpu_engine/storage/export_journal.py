"""An export keeps a journal of the files that it has finished, so that it can resume after a kill."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

from pydantic import BaseModel

from tpu_engine.storage import runs, store

REQUESTS_AT_ONCE = 16


class FinishedFile(BaseModel):
    """The journal keeps one of these records for each file that is whole."""

    format: int = runs.FORMAT
    made_from: str
    """This digest covers all that decides the file's content: the weights, their type and the tensors that it holds."""
    digest: str
    """This is what `store.file_digest` gave when the file was written."""
    sha256: str


class ExportJournal:
    """A journal belongs to the export into `folder`, the parent of `model/`. Any host may add to it."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.notes = store.join(folder, "exporting")
        self._marker = store.join(self.notes, "begun")

    def begin(self) -> None:
        store.write_bytes(self._marker, b"")

    def is_open(self) -> bool:
        return store.exists(self._marker)

    def discard(self) -> None:
        store.remove(self.notes)

    def note(self, uri: str, made_from: str, sha256: str) -> None:
        note = FinishedFile(made_from=made_from, digest=store.file_digest(uri), sha256=sha256)
        store.write_json(self._note_path(uri), note.model_dump())

    def is_finished(self, uri: str, made_from: str) -> bool:
        """Tell whether the file was written from the same inputs, and has not changed since."""
        note = self._read_note(uri)
        if note is None or note.made_from != made_from:
            return False
        return store.exists(uri) and store.file_digest(uri) == note.digest

    def hashes(self, paths: list[str]) -> tuple[dict[str, str], dict[str, str]]:
        """Return the store's digest and the SHA-256 of each file. Only small files lack a record and are read."""

        def of_file(path: str) -> FinishedFile:
            uri = store.join(self.folder, path)
            if note := self._read_note(uri):
                return note
            sha256 = hashlib.sha256(store.read_bytes(uri)).hexdigest()
            return FinishedFile(made_from="", digest=store.file_digest(uri), sha256=sha256)

        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            files = dict(zip(paths, pool.map(of_file, paths), strict=True))
        return {path: file.digest for path, file in files.items()}, {path: file.sha256 for path, file in files.items()}

    def _read_note(self, uri: str) -> FinishedFile | None:
        try:
            return store.read_stored(self._note_path(uri), FinishedFile, runs.FORMAT)
        except (FileNotFoundError, store.DamagedFile):
            return None

    def _note_path(self, uri: str) -> str:
        name = uri.removeprefix(f"{self.folder}/").replace("/", "-")
        return store.join(self.notes, f"{name}.json")
