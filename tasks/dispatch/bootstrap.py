"""Bringing a host to this machine's engine and library versions.

The engine is sent as files, so it makes no difference how podtune was installed here.
"""

import functools
import hashlib
import io
import shlex
import sys
import tarfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import tpu_engine
from tasks.dispatch.agents import Agent, marked_line
from tasks.dispatch.connection import Host
from tpu_engine.recipe.compute import Compute
from tpu_engine.storage import store

ORCHESTRATOR_ONLY = {"prefect", "cyclopts", "google-cloud-tpu"}
JAX_EXTRAS = {"tpu": "[tpu]", "cuda": "[cuda13]"}
LINUX = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}


def set_up(host: Host, compute: Compute, install: bool = True) -> Agent:
    """Send the engine to a host, install its libraries if they are missing, and return the host's agent.

    With `compute.python`, only the engine is sent. Without `install`, the libraries that were set up last serve.
    """
    # Hosts of unknown kind get libtpu too: without it, JAX could not use a TPU that is there.
    platform = compute.wanted_platform()
    pins = "" if compute.python else requirements("tpu" if platform == "auto" else platform)
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    code, archive = _engine(pins)
    libraries = store.digest([version, pins])
    script = Path(__file__).with_suffix(".sh").read_text()
    arguments = [code, libraries, version] if install and not compute.python else [code]
    output = host.run(shlex.join(["sh", "-c", script, "sh", *arguments]), archive, timeout=1800)
    root = marked_line("@root ", output, host)
    environment = f"envs/{libraries}" if install else "env"
    python = compute.python or f"{root}/{environment}/bin/python"
    path = shlex.quote(f"{root}/code/{code}") + '${PYTHONPATH:+:"$PYTHONPATH"}'
    return Agent(host, f"PYTHONPATH={path} exec {shlex.quote(python.removeprefix('~/'))}", "@installed" in output)


@functools.cache
def requirements(platform: str) -> str:
    """Everything that the engine needs, however indirectly, at the version installed here."""
    pins: dict[str, str] = {}
    seen: set[tuple[str, str]] = set()
    waiting = [("podtune", "")]
    while waiting:
        name, extra = waiting.pop()
        for needed in map(Requirement, metadata.requires(name) or ()):
            key = canonicalize_name(needed.name)
            if key in ORCHESTRATOR_ONLY or (needed.marker and not needed.marker.evaluate({**LINUX, "extra": extra})):
                continue
            try:
                pins[key] = metadata.version(key).partition("+")[0]
            except metadata.PackageNotFoundError:  # It is for Linux only, and this is not Linux: uv will choose.
                continue
            new = {(str(key), wanted) for wanted in ("", *needed.extras)} - seen
            seen |= new
            waiting += new
    extras = {"jax": JAX_EXTRAS.get(platform, "")}
    return "".join(f"{name}{extras.get(name, '')}=={version}\n" for name, version in sorted(pins.items()))


@functools.cache
def _engine(pins: str) -> tuple[str, bytes]:
    """A hash and an archive of the engine's files, with the requirements beside them."""
    package = Path(tpu_engine.__file__).parent
    paths = [path for path in sorted(package.rglob("*")) if path.is_file() and "__pycache__" not in path.parts]
    files = {str(path.relative_to(package.parent)): path.read_bytes() for path in paths}
    files["requirements.txt"] = pins.encode()
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    return store.digest(hashes), buffer.getvalue()
