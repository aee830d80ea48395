"""Find the files that a source on disk or on gs:// stands for, and those beside them that are not read."""

import glob
import os
import re
from typing import NamedTuple

from tpu_engine.data.audit.records import UnreadFile
from tpu_engine.data.readers.formats import DOCUMENT_SUFFIXES, FORMATS, format_of, is_document
from tpu_engine.errors import BadInput
from tpu_engine.recipe.data import DataSource
from tpu_engine.storage import store
from tpu_engine.storage.model_files import is_hub_id

_SPLIT_IN_NAME = re.compile(r"(?<![a-z])(train|validation|valid|val|dev|eval|test)(?:ing)?(?![a-z])")
_DEFAULT_SPLITS = {"train": ("train",), "eval": ("validation", "valid", "val", "dev", "eval", "test")}
_HIDDEN = re.compile(r"(^|.*?/)[.~][^/]*")
_NOT_DATA = re.compile(r"(^|/)(_|(readme|license)(\.[^/]*)?$|(dataset_(infos?|dict)|state)\.json$)", re.IGNORECASE)
_PICTURE = re.compile(r"\.(png|jpe?g|gif|webp|bmp|tiff?|svg)$", re.IGNORECASE)
FILES_NAMED = 10
AS_DOCUMENTS = "to read each file as one row of text, give the source `documents: true`"


class SourceFiles(NamedTuple):
    read: list[str]
    unread: list[UnreadFile]


def find_files(key: str, source: DataSource, split: str) -> SourceFiles:
    """Find the files of the source that the recipe has at `key`. `split` is the name of the split that it asks for."""
    uri = source.source
    filesystem = store.filesystem(uri)
    if is_hub_id(uri):  # A relative name was not on disk beside the recipe, so it must not be found elsewhere.
        found = SourceFiles([], [])
    elif filesystem.isfile(uri):
        if not (source.documents or format_of(uri)):
            raise BadInput(f"{key}: {uri} does not end in {_formats([uri])}")
        found = SourceFiles([uri], [])
    elif filesystem.isdir(uri):
        return _in_folder(key, source, split)
    else:
        found = _matching(source)
    if not found.read:
        unknown = [entry["file"] for entry in found.unread if entry["reason"] == "unknown_format"]
        raise BadInput(f"{key}: no data file at {uri}" + (f" ends in {_formats(unknown)}" if unknown else ""))
    _check_only_split(key, uri, split)
    return found


def unread_warning(key: str, source: DataSource, unread: list[UnreadFile]) -> str | None:
    """Return a warning that names the unread files which may be data, or None if there are none."""
    uris = [entry["file"] for entry in unread if entry["reason"] == "unknown_format"]
    if not uris:
        return None
    names = ", ".join(uri.removeprefix(f"{source.source}/") for uri in uris[:FILES_NAMED])
    if len(uris) > FILES_NAMED:
        names += f" and {len(uris) - FILES_NAMED:,} more"
    warning = f"{len(uris):,} file(s) of {key} are of a kind that is not read: {names}"
    if source.documents:
        return f"{warning}; a glob as the source reads text files with any suffix"
    return f"{warning}; {AS_DOCUMENTS}" if any(map(is_document, uris)) else warning


def pick_split(key: str, asked: str, splits: list[str]) -> str:
    usual = list(_DEFAULT_SPLITS[side_of(key)])
    if len(splits) == 1:
        usual += splits
    for name in [asked] if asked else usual:
        if name in splits:
            return name
    raise BadInput(f"{key}.split: the splits are {', '.join(splits)}; name one, as in `split: {splits[0]}`")


def side_of(key: str) -> str:
    """Return whether the source at a recipe's key is for `train` or `eval`. A command's option counts as `train`."""
    return "eval" if key.startswith("data.eval") else "train"


def _matching(source: DataSource) -> SourceFiles:
    """Find the files that match a source's glob. It has chosen its documents itself, so they may have any suffix."""
    pattern = source.source
    if store.is_local(pattern):
        matches = [path for path in glob.glob(pattern, recursive=True) if not os.path.isdir(path)]
    else:
        entries = store.filesystem(pattern).glob(pattern, detail=True)
        matches = [f"gs://{name}" for name, entry in entries.items() if entry["type"] != "directory"]
    found = SourceFiles([], [])
    for uri in sorted(matches):
        reason = _why_unread(os.path.basename(uri), source)
        if reason is None or (source.documents and reason == "unknown_format"):
            found.read.append(uri)
        else:
            found.unread.append({"file": uri, "reason": reason})
    return found


def _in_folder(key: str, source: DataSource, split: str) -> SourceFiles:
    folder = source.source
    names = list(store.files(folder))
    read = None if source.documents else _saved_to_disk(key, folder, names, split)
    if read is None:
        by_split = _by_split([name for name in names if not _why_unread(name, source)], source.documents)
        if not by_split:
            wanted = f"one of .{', .'.join(DOCUMENT_SUFFIXES)}; for others, write a glob such as {folder}/**/*.py"
            raise BadInput(
                f"{key}: the folder {folder} has no file that ends in {wanted if source.documents else _formats(names)}"
            )
        read = [store.join(folder, name) for name in by_split[pick_split(key, split, list(by_split))]]

    unread: dict[str, UnreadFile] = {}
    are_read = set(read)
    for name in names:
        hidden = _HIDDEN.match(name)  # A hidden folder is named once, and not by all that it holds.
        uri = store.join(folder, hidden[0] if hidden else name)
        if uri not in are_read:
            unread[uri] = {"file": uri, "reason": _why_unread(name, source) or "other_split"}
    return SourceFiles(read, list(unread.values()))


def _saved_to_disk(key: str, folder: str, names: list[str], split: str) -> list[str] | None:
    """Return the shards of a folder that `save_to_disk` wrote, or None for any other folder."""
    try:
        if "dataset_dict.json" in names:
            splits = store.read_json(store.join(folder, "dataset_dict.json"))["splits"]
            inner = store.join(folder, pick_split(key, split, splits))
        elif "state.json" in names and "dataset_info.json" in names:
            _check_only_split(key, folder, split)
            inner = folder
        else:
            return None
        shards = store.read_json(store.join(inner, "state.json"))["_data_files"]
        return [store.join(inner, shard["filename"]) for shard in shards]
    except (FileNotFoundError, ValueError, LookupError, TypeError) as error:
        raise BadInput(f"{key}: the save_to_disk folder {folder} is damaged or incomplete: {error!r}") from None


def _by_split(names: list[str], are_documents: bool) -> dict[str, list[str]]:
    """Group file names by the split that each one names.

    `test-plan.md` is a document like any other, so documents are split only by folders beside `train/`.
    """
    has_train_folder = any(name.startswith("train/") for name in names)
    by_split: dict[str, list[str]] = {}
    for name in names:
        if are_documents:
            named = _SPLIT_IN_NAME.fullmatch(name.lower().partition("/")[0]) if has_train_folder else None
        else:
            named = _SPLIT_IN_NAME.search(name.lower())
        by_split.setdefault(named[1] if named else "train", []).append(name)
    return by_split


def _why_unread(name: str, source: DataSource) -> str | None:
    """Return why a file is skipped whatever its split, or None if it may be read."""
    if _HIDDEN.match(name):
        return "hidden"
    if _PICTURE.search(name) or (_NOT_DATA.search(name) and not source.documents):
        return "not_data"
    is_known = is_document(name) if source.documents else format_of(name)
    return None if is_known else "unknown_format"


def _formats(names: list[str]) -> str:
    """List the suffixes that are read for an error message, with a remedy if one of these names is a document's."""
    known = f"one of .{', .'.join(FORMATS)} (text formats may add .gz)"
    return f"{known}; {AS_DOCUMENTS}" if any(map(is_document, names)) else known


def _check_only_split(key: str, uri: str, split: str) -> None:
    if split not in ("", "train") and split not in os.path.basename(uri):
        raise BadInput(f"{key}.split: {uri} has no split '{split}'; its rows are all in 'train'")
