"""How `evaluate.task_folder` travels: as an archive in the store, which each host unpacks.

A task file names its data by paths of the orchestrator. In the archive, those into the folder start with `FOLDER_MARK`,
and a host puts the place of its own copy there.
"""

import glob
import json
import os
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import yaml
from filelock import FileLock

from tpu_engine.errors import BadInput
from tpu_engine.recipe import Recipe
from tpu_engine.storage import store

FOLDER_MARK = "@podtune-task-folder"
PATH_KEYS = ("dataset_path", "data_files", "data_dir", "include")
LOADERS = ("json", "csv", "text", "parquet", "arrow")  # As `dataset_path`, these name no folder.
TASK_SUFFIXES = (".yaml", ".yml", "_yaml")  # The harness names its templates so, as in `_default_template_yaml`.


def send_task_folder(recipe: Recipe) -> str | None:
    """Put the recipe's task folder in the store, unless it is there, and return the archive's URI.

    Return None if the jobs can read the folder as it is, or if this machine does not have it, since the hosts may.
    """
    folder = recipe.evaluate.task_folder
    if folder is None or (recipe.compute.target == "local" and store.is_local(folder)):
        return None
    sources = _sources(folder, recipe.store)
    if not sources:
        return None
    tasks = {name: _with_portable_paths(uri, folder) for name, uri in sources.items() if name.endswith(TASK_SUFFIXES)}
    contents = {name: tasks.get(name) or store.file_digest(uri) for name, uri in sources.items()}
    uri = store.join(recipe.store, "task_folders", f"{store.digest(contents)}.zip")
    if not store.exists(uri):
        with store.writing(uri) as path:
            _pack(path, sources, tasks)
    return uri


def receive_task_folder(archive_uri: str) -> str:
    """Unpack a task folder that was sent, unless that has been done, and return this machine's copy."""
    folder = store.cache_dir("task_folders") / Path(archive_uri).stem
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                partial = Path(scratch, "partial")
                _unpack(archive_uri, partial, folder)
                partial.rename(folder)
    return str(folder)


def _pack(path: Path, sources: dict[str, str], tasks: dict[str, str]) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for name, source in sources.items():
            if name in tasks:
                archive.writestr(name, tasks[name].encode(errors="surrogateescape"))
            else:
                archive.write(store.local_file(source), name)


def _unpack(archive_uri: str, partial: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(store.local_file(archive_uri)) as archive:
            archive.extractall(partial)
            tasks = [partial / name for name in archive.namelist() if name.endswith(TASK_SUFFIXES)]
    except zipfile.BadZipFile:
        raise BadInput(f"{archive_uri} is damaged; delete it, and the next run sends it again") from None
    place = _quoted(str(folder))[1:-1]
    for path in tasks:
        path.write_bytes(path.read_bytes().replace(FOLDER_MARK.encode(), place.encode()))


def _sources(folder: str, store_root: str) -> dict[str, str]:
    """List the files to send, by their names in the folder. Hidden ones, such as `.env` and `.git`, stay here."""
    has_store = store.inside(folder, store_root) is not None
    sources = {}
    for name in store.files(folder):
        uri = store.join(folder, name)
        is_hidden = any(part.startswith(".") or part == "__pycache__" for part in name.split("/"))
        if not is_hidden and not (has_store and store.inside(store_root, uri)):
            sources[name] = uri
    return sources


def _with_portable_paths(task_file: str, folder: str) -> str:
    """Return a task file's text, with each path of this machine rewritten so that a host can follow it."""
    text = store.read_bytes(task_file).decode(errors="surrogateescape")
    try:
        keys = dict(_path_nodes(yaml.compose(text, yaml.BaseLoader), "", []))
    except yaml.YAMLError:  # The harness passes over such a file.
        return text
    for node in sorted(keys, key=lambda node: node.start_mark.index, reverse=True):
        # The harness looks for an included file beside the task's, and for data in the working directory.
        start = os.path.dirname(task_file) if keys[node] == "include" else os.getcwd()
        path = _portable(node.value, start, folder) if store.is_local(start) else None
        written = text[node.start_mark.index : node.end_mark.index]
        if path and not written.startswith(("|", ">")):
            anchor = written.partition(" ")[0] + " " if written.startswith("&") else ""
            text = text[: node.start_mark.index] + anchor + _quoted(path) + text[node.end_mark.index :]
    return text


def _path_nodes(node: yaml.Node | None, key: str, above: list[yaml.Node]) -> Iterator[tuple[yaml.Node, str]]:
    """Yield the YAML values below any of `PATH_KEYS`, each with that key."""
    if node is None or node in above:  # An alias may refer to what holds it.
        return
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _path_nodes(item, key, [*above, node])
    elif isinstance(node, yaml.MappingNode):
        for name, item in node.value:
            yield from _path_nodes(item, name.value if name.value in PATH_KEYS else key, [*above, node])
    elif key and node.value not in LOADERS:
        yield node, key


def _portable(value: str, start: str, folder: str) -> str | None:
    """Rewrite a path or a pattern for a host. Return None for what names no file here, such as a Hub id."""
    path = os.path.normpath(os.path.join(start, os.path.expanduser(value)))
    if not value or not store.is_local(value) or not (os.path.exists(path) or glob.glob(path, recursive=True)):
        return None
    if store.real(path) == store.real(folder):
        return FOLDER_MARK
    inside = store.inside(folder, path)
    return f"{FOLDER_MARK}/{inside}" if inside else path  # What is outside can be read only on a shared disk.


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
