"""A YAML file and dotted overrides are read into a checked `Recipe`."""

import copy
import os
import re
import sys
from collections.abc import Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from tpu_engine import paths
from tpu_engine.errors import BadInput
from tpu_engine.recipe.problems import blame
from tpu_engine.recipe.schema import Recipe
from tpu_engine.recipe.strict_yaml import MAX_BYTES, MAX_NESTING, parse_yaml

NOT_IN_PATHS = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")  # The other surrogates stand for bytes that are not UTF-8.

Written = dict[str, Any]
"""These are a recipe's keys as the user wrote them, before they are checked."""


def bundled() -> dict[str, str]:
    """Return the recipes that ship with podtune, by name."""
    folder = Path(str(resources.files("deployments"))) / "recipes"
    return {path.stem: str(path) for path in sorted(folder.glob("*.yaml"))}


def load_recipe(recipe: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Read a recipe given by path, URI or bundled name, with `overrides` such as `{"train.steps": 10}`."""
    name = os.fspath(recipe)
    values, path = read_values(name)
    changes = dict(overrides or {})
    if _is_bundled(name):  # The package's own folder is no place for a store.
        values["store"] = _from_here(values.get("store", "podtune-store"))
        if "store" in changes:
            changes["store"] = _from_here(changes["store"])
    return make_recipe(values, changes, name, os.path.dirname(path))


def read_values(name: str) -> tuple[Written, str]:
    """Return a recipe's keys as they are written, and where its file is."""
    if NOT_IN_PATHS.search(name):
        raise BadInput(f"no recipe file at {name!r}")
    path = bundled()[name] if _is_bundled(name) else _from_here(name)
    try:
        values = parse_yaml(_read(path), path)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        where = f" in {os.getcwd()}" if paths.is_local(name) and not os.path.isabs(name) else ""
        raise BadInput(f"no recipe file at {name}{where}; the bundled recipes are {', '.join(bundled())}") from None
    except PermissionError:
        raise BadInput(f"{name}: no permission to read it") from None
    except OSError as error:
        if not paths.is_local(path):  # The network may come back.
            raise
        raise BadInput(f"{name}: {error.strerror}") from None
    if not isinstance(values, dict):
        raise BadInput(f"{path}: a recipe is a mapping with keys such as model and data")
    values.setdefault("name", Path(path).stem)
    return values, path


def make_recipe(values: Written, overrides: Mapping[str, Any], origin: str, folder: str = "") -> Recipe:
    """Check the values, with the overrides applied. Relative paths start at `folder`, by default the working one."""
    for key, value in overrides.items():
        _check_storable(with_value({}, key, value), [], "an override")
    changed = with_values(values, overrides)
    _check_storable(changed, [], origin)
    try:
        return Recipe.model_validate(changed, context={"folder": folder})
    except ValidationError as error:
        own_problems = _problems_of(values, folder)
        lines = [blame(problem, origin, list(overrides), own_problems) for problem in error.errors()]
        raise BadInput("\n".join(lines)) from None


def _problems_of(values: Written, folder: str) -> list[ErrorDetails]:
    try:
        Recipe.model_validate(values, context={"folder": folder})
    except ValidationError as error:
        return error.errors()
    return []


def with_values(values: Written, changes: Mapping[str, Any]) -> Written:
    """Return a copy of `values` in which each dotted key of `changes` has its value."""
    for key, value in changes.items():
        values = with_value(values, key, value)
    return values


def with_value(values: Written, dotted: str, value: Any) -> Written:
    """Return a copy of `values` in which a key such as `data.train.0.source` has `value`."""
    parts = dotted.split(".")
    if len(parts) > MAX_NESTING:
        raise BadInput(f"cannot set {dotted:.80}: it is nested past the limit of {MAX_NESTING} levels")

    def changed(holder: Any, depth: int) -> Any:
        if depth == len(parts):
            return value
        part = parts[depth]
        key: str | int
        if isinstance(holder, list) and re.fullmatch("[0-9]{1,9}", part) and int(part) < len(holder):
            key = int(part)
            inner = holder[key]
        elif isinstance(holder, dict):
            key = part
            inner = {} if holder.get(key) in (None, "auto") else holder[key]
        else:
            raise BadInput(f"cannot set {dotted}: {'.'.join(parts[:depth])} has no entry '{part}'")
        copied: Any = copy.copy(holder)
        copied[key] = changed(inner, depth + 1)
        return copied

    return changed(values, 0)


def _check_storable(value: Any, keys: list[str], origin: str) -> None:
    """Refuse what could not be written as JSON, the form in which a recipe is stored and sent to the hosts."""
    where = f"{origin}: {'.'.join(keys):.200}"
    if len(keys) > MAX_NESTING:
        raise BadInput(f"{where}: it is nested past the limit of {MAX_NESTING} levels")
    if isinstance(value, str) and (found := re.search("[\ud800-\udfff]", value)):
        raise BadInput(f"{where}: {found[0]!r} is not a character; write the text as UTF-8")
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise BadInput(f"{where}: the number is too large")
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            _check_storable(key, keys, origin)
            _check_storable(item, [*keys, str(key)], origin)


def _is_bundled(name: str) -> bool:
    return name in bundled() and not os.path.isfile(name)


def _read(path: str) -> bytes:
    """Read a recipe's bytes, but no further than the limit, in case a data file was given by mistake."""
    with open(path, "rb") if paths.is_local(path) else paths.filesystem(path).open(path) as file:
        return file.read(MAX_BYTES + 1)


def _from_here(location: Any) -> Any:
    """Return a path as seen from the working folder. Anything else is left for the schema to judge."""
    is_path = isinstance(location, str) and paths.is_local(location) and not NOT_IN_PATHS.search(location)
    return paths.absolute(location) if is_path else location


def reset_warnings(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> list[str]:
    """Return a sentence for each override that replaces a whole section of `values`, and so drops some of its keys."""
    sentences = []
    for key, new in overrides.items():
        if key == "model.config" and "model.source" in overrides:  # The changes were for the other model.
            continue
        dropped = [name for name in _dropped(key, _value_at(values, key), new) if name not in overrides]
        if dropped:
            sentences.append(
                f"The override of {key} replaces that whole section, so the recipe's {', '.join(dropped)} no longer "
                f"apply. To change one key and keep the rest, write it with dots, as in {dropped[0]}."
            )
    return sentences


def _value_at(values: Any, dotted: str) -> Any:
    for part in dotted.split("."):
        if isinstance(values, list):
            values = {str(number): item for number, item in enumerate(values)}
        if not isinstance(values, Mapping):
            return None
        values = values.get(part)
    return values


def _dropped(path: str, old: Any, new: Any) -> Iterator[str]:
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return
    for key, value in old.items():
        if key in new:
            yield from _dropped(f"{path}.{key}", value, new[key])
        else:
            yield f"{path}.{key}"
