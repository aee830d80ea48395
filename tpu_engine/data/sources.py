"""Finds what a recipe's source names, on disk, on gs:// or on the Hub, and reads its rows."""

import glob
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import huggingface_hub as hf
from huggingface_hub import errors

from tpu_engine import store
from tpu_engine.data.readers.formats import FORMATS, TEXT_FORMATS, format_of, read_batches, read_file
from tpu_engine.data.record import Record
from tpu_engine.errors import BadInput
from tpu_engine.hub import is_hub_id
from tpu_engine.recipe.data import DataSource

_SPLIT = re.compile(r"([\w.-]*)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")
_SPLIT_IN_NAME = re.compile(r"(?<![a-z])(train|validation|valid|val|dev|eval|test)(?:ing)?(?![a-z])")
_DEFAULT_SPLITS = {"train": ("train",), "eval": ("validation", "valid", "val", "dev", "eval", "test")}
_NOT_DATA = re.compile(r"(^|/)([._~]|(readme|license)\.[^/]*$|(dataset_(infos?|dict)|state)\.json$)", re.IGNORECASE)


@dataclass(frozen=True)
class Located:
    key: str
    """Where the recipe has it, such as `data.train.0`."""
    source: DataSource
    files: tuple[str, ...]
    """Empty for a data set on the Hub."""

    @property
    def side(self) -> str:
        return self.key.split(".")[1]

    def identity(self) -> Any:
        """What decides its rows, which its path does not."""
        content = [(format_of(uri), store.file_digest(uri)) for uri in self.files] or self.source.source
        return [self.side, content, self.source.model_dump(exclude={"source"})]

    def records(self, notes: dict[str, list[str]]) -> Iterator[tuple[str, Record]]:
        """Each row with its file. `notes` gains what was worked out about each file."""
        if not self.files:
            return ((self.source.source, record) for record in self._from_hub())
        if store.filesystem(folder := self.source.source).isdir(folder):
            skipped = [name for name in _data_names(folder) if store.join(folder, name) not in self.files]
            notes[folder] = [
                f"{name} is of another split, and was not read" for name in skipped if format_of(name) != "arrow"
            ]
        _, *bounds = _parse_split(self.key, self.source.split)
        if not any(bounds):
            return self._from_files(notes)
        total = sum(1 for _ in self._from_files({}))
        ends = [round(total * int(b[:-1]) / 100) if b and b[-1] == "%" else int(b) if b else None for b in bounds]
        return itertools.islice(self._from_files(notes), *slice(*ends).indices(total))

    def _from_files(self, notes: dict[str, list[str]]) -> Iterator[tuple[str, Record]]:
        for uri in self.files:
            try:
                yield from ((uri, record) for record in read_file(uri, self.source, notes.setdefault(uri, [])))
            except BadInput as error:
                raise BadInput(f"{uri}{',' if str(error).startswith('line ') else ':'} {error}") from None

    def _from_hub(self) -> Iterator[Record]:
        import datasets

        source = self.source
        try:
            rows = datasets.load_dataset(source.source, source.config, split=source.split, revision=source.revision)
        except (ValueError, FileNotFoundError, RuntimeError, datasets.exceptions.DatasetsError) as error:
            raise BadInput(f"{self.key}: {source.source} cannot be loaded: {error.__cause__ or error}") from None
        if source.split is None:
            rows = rows[_pick_split(self.key, "", list(rows))]
        return read_batches(rows.with_format("arrow").iter(256))


def locate(key: str, source: DataSource) -> Located:
    """Quick, and reads no rows. A Hub data set comes back pinned to a commit."""
    if is_hub_id(source.source) and not format_of(source.source):
        located = Located(key, source.model_copy(update={"revision": _commit(key, source)}), ())
    else:
        located = Located(key, source, tuple(_files(key, source)))
    if locked := [uri for uri in located.files if store.is_local(uri) and not os.access(uri, os.R_OK)]:
        raise BadInput(f"{key}: {locked[0]} is missing, or you have no permission to read it")
    kinds = set(map(format_of, located.files))
    applies = {
        "revision": (not kinds, "Hub data sets"),
        "config": (kinds <= {"xlsx"}, "Hub data sets, and to the sheets of a workbook"),
        "encoding": (bool(kinds & set(TEXT_FORMATS)), "text files"),
    }
    for option, (fits, what) in applies.items():
        if getattr(source, option) and not fits:
            raise BadInput(f"{key}.{option} applies to {what}, and {source.source} is not one")
    return located


def _commit(key: str, source: DataSource) -> str | None:
    if re.fullmatch("[0-9a-f]{40}", source.revision or ""):
        return source.revision
    try:
        return hf.dataset_info(source.source, revision=source.revision).sha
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


def _files(key: str, source: DataSource) -> list[str]:
    uri, split = source.source, _parse_split(key, source.split)[0]
    filesystem = store.filesystem(uri)
    if is_hub_id(uri):  # A relative name was not on disk beside the recipe, so it must not be found elsewhere.
        found = []
    elif filesystem.isfile(uri):
        if not format_of(uri):
            raise BadInput(f"{key}: {uri} does not end in one of .{', .'.join(FORMATS)} (text formats may add .gz)")
        found = [uri]
    elif filesystem.isdir(uri):
        return _in_folder(key, uri, split)
    else:
        matches = glob.glob(uri, recursive=True) if store.is_local(uri) else filesystem.glob(uri)
        names = (name for name in matches if format_of(name) and not _NOT_DATA.search(os.path.basename(name)))
        found = sorted(name if store.is_local(uri) else f"gs://{name}" for name in names)
    if not found:
        raise BadInput(f"{key}: no data file at {uri}")
    _only_split(key, uri, split)
    return found


def _in_folder(key: str, folder: str, split: str) -> list[str]:
    names = list(store.files(folder))
    if "dataset_dict.json" in names:
        splits = store.read_json(store.join(folder, "dataset_dict.json"))["splits"]
        return _in_folder(key, store.join(folder, _pick_split(key, split, splits)), "")
    if "state.json" in names and "dataset_info.json" in names:
        _only_split(key, folder, split)
        shards = store.read_json(store.join(folder, "state.json"))["_data_files"]
        return [store.join(folder, shard["filename"]) for shard in shards]
    by_split: dict[str, list[str]] = {}
    for name in _data_names(folder):
        named = _SPLIT_IN_NAME.search(name.lower())
        by_split.setdefault(named[1] if named else "train", []).append(store.join(folder, name))
    if not by_split:
        raise BadInput(f"{key}: the folder {folder} has no file that ends in one of .{', .'.join(FORMATS)}")
    return by_split[_pick_split(key, split, list(by_split))]


def _data_names(folder: str) -> list[str]:
    return [name for name in store.files(folder) if format_of(name) and not _NOT_DATA.search(name)]


def _parse_split(key: str, split: str | None) -> tuple[Any, ...]:
    if not (match := _SPLIT.fullmatch((split or "").replace(" ", ""))):
        raise BadInput(f"{key}.split: write a name or a slice, such as train, train[:90%] or train[100:200]")
    return match.groups()


def _only_split(key: str, uri: str, split: str) -> None:
    if split not in ("", "train") and split not in os.path.basename(uri):
        raise BadInput(f"{key}.split: {uri} has no split '{split}'; its rows are all in 'train'")


def _pick_split(key: str, asked: str, splits: list[str]) -> str:
    usual = [*_DEFAULT_SPLITS[key.split(".")[1]], *(splits if len(splits) == 1 else ())]
    for name in [asked] if asked else usual:
        if name in splits:
            return name
    raise BadInput(f"{key}.split: the splits are {', '.join(splits)}; name one, as in `split: {splits[0]}`")
