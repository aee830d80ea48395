"""A host gets the engine's libraries, those of the extras that a recipe implies, and `compute.packages`."""

import functools
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tpu_engine.errors import BadInput
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.compute import Compute
from tpu_engine.recipe.packages import applies_on_hosts, local_wheel

Extras = tuple[str, ...]
"""These are names of podtune's extras, as in pyproject.toml."""

ORCHESTRATOR_ONLY = {"prefect", "cyclopts", "google-cloud-tpu"}
# Hosts of unknown kind get libtpu too: without it, JAX could not use a TPU that is there.
JAX_EXTRAS = {"auto": "[tpu]", "tpu": "[tpu]", "cuda": "[cuda13]", "cpu": ""}


def extras_for(recipe: Recipe) -> Extras:
    """List the extras that the recipe's jobs import. Images need none here, since hosts never prepare data."""
    return ("benchmarks",) if recipe.evaluate.tasks else ()


def installation_files(compute: Compute, extras: Extras) -> dict[str, bytes]:
    """Return requirements.txt and the local wheels that it names, by their paths on a host."""
    files = {}
    lines = []
    for name, version in pinned_versions(extras).items():
        variant = JAX_EXTRAS[compute.wanted_platform()] if name == "jax" else ""
        lines.append(f"{name}{variant}=={version}")
    for requirement in map(Requirement, compute.packages):
        if wheel := local_wheel(requirement):
            try:
                files[f"wheels/{wheel.name}"] = wheel.read_bytes()
            except OSError as error:
                raise BadInput(f"compute.packages: cannot read {wheel}: {error.strerror}") from None
            requirement.url = f"./wheels/{wheel.name}"
        lines.append(str(requirement))
    files["requirements.txt"] = "".join(f"{line}\n" for line in lines).encode()
    return files


@functools.cache
def pinned_versions(extras: Extras) -> dict[str, str]:
    """Map each package that the engine and the extras need, however indirectly, to the version installed here."""
    pins: dict[str, str] = {}
    seen: set[tuple[str, str]] = set()
    waiting = [("podtune", extra) for extra in ("", *extras)]
    while waiting:
        name, extra = waiting.pop()
        for needed in map(Requirement, metadata.requires(name) or ()):
            key = canonicalize_name(needed.name)
            if key in ORCHESTRATOR_ONLY or not applies_on_hosts(needed, extra):
                continue
            try:
                pins[key] = metadata.version(key).partition("+")[0]
            except metadata.PackageNotFoundError:
                if name == "podtune" and extra:
                    raise BadInput(f"the recipe needs {key}: install podtune with its {extra} extra") from None
                continue  # It is for Linux only, and this is not Linux: uv will choose.
            new = {(str(key), wanted) for wanted in ("", *needed.extras)} - seen
            seen |= new
            waiting += new
    return dict(sorted(pins.items()))
