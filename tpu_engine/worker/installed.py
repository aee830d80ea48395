"""These functions compare the packages of a Python with what `compute.packages` and JAX ask for."""

import zlib
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tpu_engine.errors import BadInput
from tpu_engine.recipe.packages import applies_on_hosts

MISSING = "missing"
"""This stands for the version of a package that is not installed."""


def package_names(packages: Sequence[str]) -> list[str]:
    return [canonicalize_name(Requirement(text).name) for text in packages]


def installed_versions(names: Sequence[str]) -> dict[str, str]:
    """Return the version of each named package in this Python."""
    versions = {}
    for name in names:
        try:
            versions[name] = metadata.version(name).partition("+")[0]
        except metadata.PackageNotFoundError:
            versions[name] = MISSING
    return versions


def unmet_requirements(packages: Sequence[str], versions: Mapping[str, str]) -> list[str]:
    """List the requirements that `versions` rules out, each with what was found. A name that it lacks is not judged."""
    unmet = []
    for text, name in zip(packages, package_names(packages), strict=True):
        requirement = Requirement(text)
        if name not in versions or not applies_on_hosts(requirement):
            continue
        if versions[name] == MISSING:
            unmet.append(text)
        elif not requirement.specifier.contains(versions[name], prereleases=True):
            unmet.append(f"{text} (it has {versions[name]})")
    return unmet


def check_libtpu() -> None:
    """Refuse a libtpu that is older than the one JAX was released with, as a notebook's or an image's own may be.

    JAX would fail on it only at some kernel, with an error that names neither version.
    """
    found = installed_versions(["libtpu"])["libtpu"]
    if found == MISSING:  # JAX may find one by TPU_LIBRARY_PATH, and says so itself if it does not.
        return
    for requirement in map(Requirement, metadata.requires("jax") or ()):
        if requirement.name == "libtpu" and applies_on_hosts(requirement, "tpu"):
            wanted = min(Version(clause.version.removesuffix(".*")) for clause in requirement.specifier)
            if Version(found).release < wanted.release:
                raise BadInput(
                    f"this Python has libtpu {found}, and jax {metadata.version('jax')} needs {wanted}: "
                    "install podtune with its tpu extra"
                )


def differing_module(name: str, wheel_files: Mapping[str, int]) -> str | None:
    """Find a module in which an installed package differs from a wheel. A rebuilt wheel may keep its version."""
    try:
        package = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return None
    for file, crc in wheel_files.items():
        if file.endswith(".py") and ".data/" not in file:
            installed = Path(str(package.locate_file(file)))
            if not installed.is_file() or zlib.crc32(installed.read_bytes()) != crc:
                return file
    return None
