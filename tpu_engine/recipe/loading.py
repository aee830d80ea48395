"""From a YAML file and dotted overrides to a checked `Recipe`."""

import os
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from tpu_engine import store
from tpu_engine.errors import BadInput
from tpu_engine.recipe.schema import Recipe


def bundled() -> dict[str, str]:
    """The recipes that ship with podtune, by name."""
    folder = Path(str(resources.files("deployments"))) / "recipes"
    return {path.stem: str(path) for path in sorted(folder.glob("*.yaml"))}


def load_recipe(recipe: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Read a recipe given by path, URI or bundled name, with `overrides` such as `{"train.steps": 10}`."""
    name = os.fspath(recipe)
    is_bundled = name in bundled() and not os.path.isfile(name)
    path = (
        bundled()[name] if is_bundled else os.path.abspath(os.path.expanduser(name)) if store.is_local(name) else name
    )
    try:
        values = parse_yaml(store.read_bytes(path), path)
    except (FileNotFoundError, IsADirectoryError):
        raise BadInput(f"no recipe file at {name}; the bundled recipes are {', '.join(bundled())}") from None
    if not isinstance(values, dict):
        raise BadInput(f"{path}: a recipe is a mapping with keys such as model and data")
    values.setdefault("name", Path(path).stem)
    for key, value in (overrides or {}).items():
        _assign(values, key, value)
    if is_bundled:  # The package's own folder is no place for a store.
        values["store"] = _from_here(values.get("store", "podtune-store"))
    try:
        return Recipe.model_validate(values, context={"folder": os.path.dirname(path)})
    except ValidationError as error:
        raise BadInput(f"{name}: " + "\n".join(_explain(problem) for problem in error.errors())) from None


def parse_yaml(text: bytes | str, origin: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise BadInput(f"{origin} is not valid YAML: {error}") from None


def _from_here(location: Any) -> Any:
    is_path = isinstance(location, str) and store.is_local(location)
    return os.path.abspath(os.path.expanduser(location)) if is_path else location


def _assign(values: Any, dotted: str, value: Any) -> None:
    parts = dotted.split(".")
    for depth, part in enumerate(parts, 1):
        key: Any = part
        if isinstance(values, list) and part.isdigit() and int(part) < len(values):
            key = int(part)
        elif not isinstance(values, dict):
            raise BadInput(f"cannot set {dotted}: {'.'.join(parts[: depth - 1])} has no entry '{part}'")
        if depth == len(parts):
            values[key] = value
        elif isinstance(values, dict) and values.get(key) in (None, "auto"):
            values[key] = {}
        values = values[key]


def _explain(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    message = problem["msg"].removeprefix("Value error, ")
    if not isinstance(problem["input"], dict | list):
        message += f" (got {problem['input']!r})"
    return f"{key}: {message}" if key else message
