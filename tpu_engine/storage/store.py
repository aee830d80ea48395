"""Files in a store, which is a local folder or a gs:// prefix. Locations are plain strings."""

import base64
import contextlib
import glob
import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import google_crc32c

from tpu_engine.errors import BadInput
from tpu_engine.paths import absolute as absolute
from tpu_engine.paths import exists as exists
from tpu_engine.paths import filesystem as filesystem
from tpu_engine.paths import is_local as is_local
from tpu_engine.paths import join as join

if TYPE_CHECKING:
    from pydantic import BaseModel

MANIFEST = "manifest.json"
ALWAYS_READ_BYTES = 2**20  # A larger local file is not read for its checksum again while its stamp is the same.
BLOCK_BYTES = 2**22
FILES_AT_ONCE = 8
Stored = TypeVar("Stored", bound="BaseModel")


class DamagedFile(BadInput):
    """A file that podtune wrote is cut short or garbled."""


class ListedFile(NamedTuple):
    """A folder's listing says this much about each file."""

    size: int
    digest: str | None  # A bucket's listing gives what `file_digest` would; a local one does not.
    stamp: str  # It changes with every write: a local file's size and times, or an object's generation.
    crc32c: str | None = None  # A bucket's listing has it, in base64.


def kind(uri: str) -> str:
    return "local" if is_local(uri) else "gs"


def real(uri: str) -> str:
    """Return the one name of a location, through whatever symbolic links it was reached."""
    return os.path.realpath(uri) if is_local(uri) else uri


def inside(root: str, uri: str) -> str | None:
    """Return the path of `uri` relative to the folder `root`, or None if it lies elsewhere."""
    for folder, path in ((real(root), real(uri)), (root, uri)):  # A part of the store may be a link to elsewhere.
        if path.startswith(f"{folder}/"):
            return path.removeprefix(f"{folder}/")
    return None


def remove(uri: str) -> None:
    """Delete a file or a folder, if it is there."""
    if is_local(uri):
        if os.path.isdir(uri):
            shutil.rmtree(uri)
        else:
            Path(uri).unlink(missing_ok=True)
        return
    paths = [glob.escape(path) for path in filesystem(uri).find(uri)]  # `rm` reads brackets and stars as a pattern.
    with contextlib.suppress(FileNotFoundError):
        filesystem(uri).rm(paths)  # One request deletes a hundred objects.


def files(folder: str) -> dict[str, int]:
    """Return the size of each file below `folder`, by its relative name."""
    return {name: file.size for name, file in listing(folder).items()}


def listing(folder: str) -> dict[str, ListedFile]:
    """List the files below `folder`, by their relative names."""
    if is_local(folder):  # fsspec would give a link's own size, and the Hub's cache is all links.
        return _local_listing(folder)
    root = folder.removeprefix("gs://").rstrip("/") + "/"
    found = filesystem(folder).find(folder, detail=True)
    return {path.removeprefix(root): _listed_object(info) for path, info in sorted(found.items()) if path[-1] != "/"}


def _local_listing(folder: str) -> dict[str, ListedFile]:
    """List a local folder. A running job may rename and delete files meanwhile, and those are left out."""
    paths = [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]
    found = {}
    for path in sorted(paths):
        with contextlib.suppress(FileNotFoundError):
            if path.is_file():
                found[path.relative_to(folder).as_posix()] = _listed(path)
    return found


def _listed_object(info: dict[str, Any]) -> ListedFile:
    content = _object_digest(info)
    return ListedFile(int(info["size"]), content, f"{content}-{info.get('generation')}", info.get("crc32c"))


def _listed(path: Path) -> ListedFile:
    stat = path.stat()
    return ListedFile(stat.st_size, None, f"{stat.st_size}-{stat.st_mtime_ns}-{stat.st_ctime_ns}")


def _object_digest(info: dict[str, Any]) -> str:
    return digest([info.get("crc32c"), info.get("md5Hash"), int(info["size"])])


def folders(folder: str) -> list[str]:
    """List the folders that lie directly inside `folder`."""
    try:
        found = filesystem(folder).ls(folder, detail=True)
    except FileNotFoundError:
        return []
    names = (entry["name"].rstrip("/").rpartition("/")[2] for entry in found if entry["type"] == "directory")
    return [join(folder, name) for name in sorted(names)]


def read_bytes(uri: str, start: int | None = None, end: int | None = None) -> bytes:
    return filesystem(uri).cat_file(uri, start=start, end=end)


def write_bytes(uri: str, content: bytes) -> None:
    """Write a file atomically, so that readers see the old content or the new, and never a part."""
    if not is_local(uri):
        filesystem(uri).pipe_file(uri, content)
        return
    Path(uri).parent.mkdir(parents=True, exist_ok=True)
    partial = Path(uri).with_name(f".{uuid.uuid4().hex}.partial")
    partial.write_bytes(content)
    partial.replace(uri)


def read_json(uri: str) -> Any:
    return json.loads(read_bytes(uri))


def read_stored(uri: str, schema: type[Stored], version: int) -> Stored:
    """Read and validate one of podtune's own JSON files, whose format may be up to `version`."""
    content = read_bytes(uri)
    try:
        found = json.loads(content)
        check_format(uri, found, version)
        return schema.model_validate(found)
    except (ValueError, LookupError, TypeError):
        raise DamagedFile(f"{uri} is damaged") from None


def copy(source: str, target: str) -> None:
    """Copy a file within one store, without moving its bytes where that can be. It replaces `target` at once."""
    if not is_local(source):
        filesystem(source).cp_file(source, target)
        return
    with writing(target) as path:
        try:
            path.hardlink_to(source)
        except OSError:  # Some file systems have no hard links.
            shutil.copyfile(source, path)


def write_json(uri: str, value: Any) -> None:
    write_bytes(uri, json.dumps(value, indent=2, ensure_ascii=False).encode() + b"\n")


def digest(value: Any) -> str:
    """Return a short, stable hash of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def cache_dir(*parts: str) -> Path:
    """Return a folder of this machine's cache, which holds only what can be made again."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "podtune"
    path = Path(os.environ.get("PODTUNE_CACHE") or default).joinpath(*parts)
    path.mkdir(parents=True, exist_ok=True)
    return path


def file_digest(uri: str) -> str:
    """Return a digest of a file's content. A large local file is read once for each change of its inode."""
    if not is_local(uri):
        return _object_digest(filesystem(uri).info(uri))
    stat = os.stat(uri)
    memo = cache_dir("digests") / digest([os.path.realpath(uri), stat.st_ino, stat.st_size, stat.st_ctime_ns])
    is_large = stat.st_size > 2**26
    if is_large and memo.exists():
        return memo.read_text()
    with open(uri, "rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    if is_large:
        write_bytes(str(memo), found.encode())
    return found


def file_crc32c(path: Path) -> str:
    """Return a local file's checksum in Cloud Storage's spelling, so that it holds wherever a store is copied."""
    file = _listed(path)
    memo = cache_dir("checksums") / digest([os.path.realpath(path), file.stamp])
    is_large = file.size > ALWAYS_READ_BYTES
    if is_large and memo.exists():
        return memo.read_text()
    checksum = google_crc32c.Checksum()
    with path.open("rb") as opened:
        while block := opened.read(BLOCK_BYTES):
            checksum.update(block)
    found = base64.b64encode(checksum.digest()).decode()
    if is_large:
        write_bytes(str(memo), found.encode())
    return found


def download_path(uri: str) -> Path:
    """Return the path at which `local_file` keeps a file of a bucket."""
    return cache_dir("downloads", file_digest(uri)) / uri.rsplit("/", 1)[-1]


def local_file(uri: str) -> Path:
    """Return a file's path on this machine. A bucket's file is downloaded, unless the cache has an undamaged copy."""
    if is_local(uri):
        return Path(uri)
    path = download_path(uri)
    if not (path.exists() and filesystem(uri).info(uri).get("crc32c") in (None, file_crc32c(path))):
        partial = path.with_name(f".{uuid.uuid4().hex}.partial")
        filesystem(uri).get_file(uri, str(partial))
        partial.replace(path)
    return path


@contextlib.contextmanager
def writing(uri: str) -> Iterator[Path]:
    """Yield a local path to write to. The file becomes `uri` when the block ends without an error."""
    if is_local(uri):
        Path(uri).parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial", dir=Path(uri).parent if is_local(uri) else None) as folder:
        path = Path(folder) / "file"
        yield path
        if is_local(uri):
            path.replace(uri)
        else:
            filesystem(uri).put_file(str(path), uri)


def seal(
    folder: str, record: dict[str, Any], version: int, on_checked: Callable[[int], None] = lambda size: None
) -> dict[str, Any]:
    """Mark a stage's output as whole, with a checksum of each file. Write this last.

    `on_checked` is told each file's size, once its checksum is known.
    """
    present = {name: file for name, file in listing(folder).items() if name != MANIFEST and ".partial" not in name}

    def checksum(name: str) -> str | None:
        found = _crc32c(join(folder, name), present[name])
        on_checked(present[name].size)
        return found

    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        checksums = dict(zip(present, pool.map(checksum, present), strict=True))
    manifest = {
        "format": version,
        **record,
        "files": {name: file.size for name, file in present.items()},
        "crc32c": checksums,
        "stamps": {name: file.stamp for name, file in present.items() if file.size > ALWAYS_READ_BYTES},
    }
    write_json(join(folder, MANIFEST), manifest)
    return manifest


def sealed(folder: str, version: int) -> dict[str, Any] | None:
    """Return the manifest that `seal` wrote, or None if the output is unfinished, or has a lost or changed file.

    In a bucket this takes one listing. On a disk it reads the small files, and those whose stamps have changed.
    """
    try:
        manifest = read_json(join(folder, MANIFEST))
    except (FileNotFoundError, ValueError):
        return None
    check_format(folder, manifest, version)
    present = listing(folder)
    if any(name not in present or present[name].size != size for name, size in manifest["files"].items()):
        return None
    for name, written in manifest.get("crc32c", {}).items():  # Earlier releases recorded none.
        is_untouched = present[name].stamp == manifest["stamps"].get(name)
        if written and not is_untouched and _crc32c(join(folder, name), present[name]) not in (written, None):
            return None
    return manifest


def _crc32c(uri: str, file: ListedFile) -> str | None:
    return file_crc32c(Path(uri)) if is_local(uri) else file.crc32c


def check_format(uri: str, record: dict[str, Any], version: int) -> None:
    if record["format"] > version:
        raise BadInput(f"{uri} has format {record['format']}, and this podtune reads up to {version}: upgrade podtune")
