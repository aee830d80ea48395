"""Find what a recipe's source names, on disk, on gs:// or on the Hub, and read its rows."""

import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import huggingface_hub as hf
from huggingface_hub import errors

from tpu_engine.data.audit.records import FileNote, UnreadFile
from tpu_engine.data.readers.columnar import ROWS_AT_ONCE, read_batches
from tpu_engine.data.readers.formats import TEXT_FORMATS, format_of, is_document, read_file
from tpu_engine.data.record import BadLine, Record, Remark, ShareRead
from tpu_engine.data.sources.files import find_files, pick_split, side_of
from tpu_engine.errors import BadInput
from tpu_engine.recipe.data import DataSource
from tpu_engine.storage import hub, store
from tpu_engine.storage.model_files import is_hub_id

_SPLIT = re.compile(r"([\w.-]*)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")


class _Split(NamedTuple):
    """These are the parts of a source's `split`, such as `train[10:90%]`. A part that is left out is empty."""

    name: str
    start: str
    end: str


@dataclass(frozen=True)
class LocatedSource:
    """A located source is a source of the recipe, with the files that it stands for."""

    key: str
    """The recipe has the source at this key, such as `data.train.0`."""
    settings: DataSource
    files: tuple[str, ...]
    """These files are read. A data set on the Hub has none."""
    unread: tuple[UnreadFile, ...] = ()
    """These are the other files of the source's folder or glob."""
    is_made: bool = False
    """If true, the files are those that its `generate` made: the rows to train on, and then the held-out ones."""

    @property
    def side(self) -> str:
        return side_of(self.key)

    def identity(self) -> list[Any]:
        """Return all that decides the source's rows, for a cache key. Its path is no part of that."""
        content = [(format_of(uri), store.file_digest(uri)) for uri in self.files] or self.settings.source
        left_out = {"source", "generate"} if self.settings.name else {"source", "generate", "name"}
        return [self.side, content, self.settings.model_dump(exclude=left_out)]


class SourceReader:
    """A reader makes one pass over a source's rows. As it goes, `notes` gains what was guessed about each file."""

    def __init__(self, source: LocatedSource) -> None:
        self.source = source
        self.notes: list[FileNote] = []
        self.share_read = 0.0  # This goes from 0 to 1. Every file counts for the same.

    def records(self) -> Iterator[tuple[str, Record]]:
        """Yield each row of the source, with the file that it is in."""
        if not self.source.files:
            return ((self.source.settings.source, record) for record in self._from_hub())
        self._note_other_splits()
        split = _parse_split(self.source.key, self.source.settings.split)
        if not (split.start or split.end):
            return self._from_files()
        total = sum(1 for _ in SourceReader(self.source)._from_files())
        wanted = slice(_row_number(split.start, total), _row_number(split.end, total))
        return itertools.islice(self._from_files(), *wanted.indices(total))

    def _note_other_splits(self) -> None:
        folder = self.source.settings.source
        for unread in self.source.unread:
            name = unread["file"].removeprefix(folder).lstrip("/")
            if unread["reason"] == "other_split" and format_of(name) != "arrow":
                self.notes.append({"file": folder, "note": f"{name} is of another split, and was not read"})

    def _from_files(self) -> Iterator[tuple[str, Record]]:
        files = self.source.files
        for number, uri in enumerate(files):
            self.share_read = number / len(files)
            try:
                for item in read_file(uri, self.source.settings):
                    if isinstance(item, Remark):
                        self.notes.append({"file": uri, "note": item.text})
                    elif isinstance(item, ShareRead):
                        self.share_read = (number + item.share) / len(files)
                    else:
                        yield uri, item
            except BadLine as error:
                raise BadInput(f"{uri}, {error}") from None
            except BadInput as error:
                raise BadInput(f"{uri}: {error}") from None

    def _from_hub(self) -> Iterator[Record]:
        import datasets

        key = self.source.key
        source = self.source.settings
        try:
            rows = datasets.load_dataset(source.source, source.config, split=source.split, revision=source.revision)
        except (ValueError, FileNotFoundError, RuntimeError, datasets.exceptions.DatasetsError) as error:
            raise BadInput(f"{key}: {source.source} cannot be loaded: {error.__cause__ or error}") from None
        if source.split is None:
            rows = rows[pick_split(key, "", list(rows))]
        total = len(rows)
        for record in read_batches(rows.with_format("arrow").iter(ROWS_AT_ONCE)):
            self.share_read = record.line / total
            yield record


def locate(key: str, source: DataSource) -> LocatedSource:
    """Find a source without reading its rows. A Hub data set comes back pinned to a commit."""
    if is_hub_id(source.source) and not (format_of(source.source) or is_document(source.source) or source.documents):
        located = LocatedSource(key, source.model_copy(update={"revision": _commit(key, source)}), ())
    else:
        found = find_files(key, source, _parse_split(key, source.split).name)
        located = LocatedSource(key, source, tuple(found.read), tuple(found.unread))
    for uri in located.files:
        if store.is_local(uri) and not os.access(uri, os.R_OK):
            raise BadInput(f"{key}: {uri} is missing, or you have no permission to read it")

    def misplaced(option: str, what: str) -> BadInput:
        return BadInput(f"{key}.{option} applies to {what}, and {source.source} is not one")

    kinds = {"txt"} if source.documents else set(map(format_of, located.files))
    if source.revision and kinds:
        raise misplaced("revision", "Hub data sets")
    if source.config and not kinds <= {"xlsx"}:
        raise misplaced("config", "Hub data sets, and to the sheets of a workbook")
    if source.encoding and not kinds & set(TEXT_FORMATS):
        raise misplaced("encoding", "text files")
    return located


def _commit(key: str, source: DataSource) -> str | None:
    if re.fullmatch("[0-9a-f]{40}", source.revision or ""):
        return source.revision
    try:
        return hub.within_rate_limit(lambda: hf.dataset_info(source.source, revision=source.revision)).sha
    except errors.OfflineModeIsEnabled:
        problem = "is no file or folder; if it is a Hub data set, give its commit as `revision` to use it offline"
    except errors.GatedRepoError:
        problem = "is gated; accept its terms on the Hub, and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {source.revision}"
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code not in (401, 403, 404):
            raise
        problem = "is neither a file, a folder nor a Hub data set that you can read (if private, set HF_TOKEN)"
    raise BadInput(f"{key}: {source.source} {problem}")


def _parse_split(key: str, split: str | None) -> _Split:
    match = _SPLIT.fullmatch((split or "").replace(" ", ""))
    if not match:
        raise BadInput(f"{key}.split: write a name or a slice, such as train, train[:90%] or train[100:200]")
    return _Split(*match.groups(default=""))


def _row_number(bound: str, total: int) -> int | None:
    if bound.endswith("%"):
        return round(total * int(bound.removesuffix("%")) / 100)
    return int(bound) if bound else None
