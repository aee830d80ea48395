"""Setting up a host gives it this machine's engine and library versions.

The engine is sent as files, so it makes no difference how podtune was installed here.
"""

import functools
import hashlib
import io
import shlex
import sys
import tarfile
from pathlib import Path

import tpu_engine
from tasks.dispatch.launch.agents import Agent, marked_line
from tasks.dispatch.launch.connection import Host
from tasks.dispatch.launch.libraries import Extras, installation_files
from tpu_engine.errors import BadInput, DiskFull
from tpu_engine.recipe.compute import Compute
from tpu_engine.storage import store
from tpu_engine.storage.disk import mentions_full_disk


def set_up(host: Host, compute: Compute, install: bool = True, extras: Extras = ()) -> Agent:
    """Send the engine to a host, install its libraries if they are missing, and return the host's agent.

    With `compute.python`, only the engine is sent. Without `install`, the libraries that were set up last serve.
    """
    needs_libraries = install and not compute.python
    library_files = installation_files(compute, extras) if needs_libraries else {}
    files = _engine_files() | library_files
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    code = _digest(files)
    libraries = store.digest([version, _digest(library_files)])
    script = Path(__file__).with_suffix(".sh").read_text()
    arguments = [code, libraries, version] if needs_libraries else [code]
    output = host.run(shlex.join(["sh", "-c", script, "sh", *arguments]), _archive(files), timeout=1800)
    if "@refused" in output:
        raise _installation_error(host, output.partition("@refused")[2].strip())
    root = marked_line("@root ", output, host)
    environment = f"envs/{libraries}" if install else "env"
    python = compute.python or f"{root}/{environment}/bin/python"
    path = shlex.quote(f"{root}/code/{code}") + '${PYTHONPATH:+:"$PYTHONPATH"}'
    start_python = f"PYTHONPATH={path} exec {shlex.quote(python.removeprefix('~/'))}"
    return Agent(host, start_python, "@installed" in output, tuple(compute.secrets))


def _installation_error(host: Host, complaint: str) -> BadInput | DiskFull:
    if mentions_full_disk(complaint):
        return DiskFull(f"podtune's cache on {host.name}")
    return BadInput(
        f"{host.name} cannot install the libraries. They are compute.packages, and podtune's own at the versions "
        f"that this machine has.\n{complaint[-2000:]}"
    )


@functools.cache
def _engine_files() -> dict[str, bytes]:
    package = Path(tpu_engine.__file__).parent
    paths = [path for path in sorted(package.rglob("*")) if path.is_file() and "__pycache__" not in path.parts]
    return {str(path.relative_to(package.parent)): path.read_bytes() for path in paths}


def _digest(files: dict[str, bytes]) -> str:
    return store.digest({name: hashlib.sha256(content).hexdigest() for name, content in files.items()})


def _archive(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()
