"""A release's project folder as one archive that holds no path of the machine that made it."""

import hashlib
import json
import socket
import sys
import tarfile
from pathlib import Path

PLACEHOLDER = "@PROJECT@"
ARCHIVE = "project.tar.xz"
RELEASES = sorted(path.parent for path in Path(__file__).parent.glob(f"*/{ARCHIVE}"))


def pack(project, release):
    """Writes the placeholder into the project's files, and the project into the release's folder."""
    relocate(project, str(project), PLACEHOLDER)
    private = [str(project.parent), str(Path.home()), str(Path.cwd()), sys.prefix, socket.gethostname()]
    with tarfile.open(release / ARCHIVE, "w:xz") as archive:
        for path in files(project):
            if path.suffix == ".lock":
                continue
            assert not [text for text in private if mentions(path, text)], path
            entry = tarfile.TarInfo(path.relative_to(project).as_posix())  # With no owner and no time.
            entry.size = path.stat().st_size
            with path.open("rb") as file:
                archive.addfile(entry, file)


def unpack(release, project):
    """Makes `project` what it would be had the release run there."""
    with tarfile.open(release / ARCHIVE) as archive:
        archive.extractall(project, filter="data")
    relocate(project, PLACEHOLDER, str(project))


def relocate(project, old, new):
    """Replaces a path in every file, and corrects what manifests and records say of the changed files."""
    changed = [path for path in files(project) if old.encode() in path.read_bytes()]
    for path in changed:
        path.write_bytes(path.read_bytes().decode().replace(old, new).encode())

    def corrected(folder, sizes):
        return sizes | {name: (folder / name).stat().st_size for name in sizes if folder / name in changed}

    for path in project.glob("store/*/*/manifest.json"):
        manifest = json.loads(path.read_text())
        write_record(path, manifest | {"files": corrected(path.parent, manifest["files"])})
    for path in project.glob("store/runs/*/*/stages/*.json"):
        record = json.loads(path.read_text())
        outputs = {name: corrected(path.parents[1] / name, sizes) for name, sizes in record["outputs"].items()}
        for name in record.get("sha256", {}):
            sha256 = hashlib.sha256((path.parents[1] / name).read_bytes()).hexdigest()
            if path.parents[1] / name in changed:
                record["sha256"][name] = sha256
                record["digests"]["local"][name] = sha256[:16]
        write_record(path, record | {"outputs": outputs})


def write_record(path, record):
    path.write_text(json.dumps(record, indent=2, ensure_ascii=False) + "\n")


def mentions(path, text):
    content = path.read_bytes()
    is_binary = b"\0" in content
    if is_binary and len(text) < 5:  # So short a name is among any weights by chance.
        return False
    return text.encode() in content


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())
