"""From a YAML file and dotted overrides to a checked `Recipe`."""

import copy
import os
import re
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import ValidationError

from tpu_engine import store
from tpu_engine.data.readers.textfiles import decode
from tpu_engine.errors import BadInput
from tpu_engine.recipe.schema import Recipe

MAX_BYTES, MAX_NESTING, MAX_VALUES = 2**18, 32, 20_000


def bundled() -> dict[str, str]:
    """The recipes that ship with podtune, by name."""
    folder = Path(str(resources.files("deployments"))) / "recipes"
    return {path.stem: str(path) for path in sorted(folder.glob("*.yaml"))}


def load_recipe(recipe: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Read a recipe given by path, URI or bundled name, with `overrides` such as `{"train.steps": 10}`."""
    name = os.fspath(recipe)
    values, path = read_values(name)
    changes = dict(overrides or {})
    if _is_bundled(name):  # The package's own folder is no place for a store.
        changes["store"] = _from_here(changes.get("store", values.get("store", "podtune-store")))
    return make_recipe(values, changes, name, os.path.dirname(path))


def _is_bundled(name: str) -> bool:
    return name in bundled() and not os.path.isfile(name)


def read_values(name: str) -> tuple[dict[str, Any], str]:
    """A recipe's keys as they are written, and where its file is."""
    is_bundled = _is_bundled(name)
    path = (
        bundled()[name] if is_bundled else os.path.abspath(os.path.expanduser(name)) if store.is_local(name) else name
    )
    try:
        values = parse_yaml(_read(path), path)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise BadInput(f"no recipe file at {name}; the bundled recipes are {', '.join(bundled())}") from None
    except PermissionError:
        raise BadInput(f"{name}: no permission to read it") from None
    if not isinstance(values, dict):
        raise BadInput(f"{path}: a recipe is a mapping with keys such as model and data")
    values.setdefault("name", Path(path).stem)
    return values, path


def make_recipe(values: dict[str, Any], overrides: Mapping[str, Any], origin: str, folder: str = "") -> Recipe:
    """Relative paths start at `folder`, by default the working one."""
    for key, value in overrides.items():
        assign(values, key, value)
    try:
        return Recipe.model_validate(values, context={"folder": folder})
    except ValidationError as error:
        raise BadInput(f"{origin}: " + "\n".join(explain(problem) for problem in error.errors())) from None


def parse_yaml(text: bytes | str, origin: str) -> Any:
    if len(text) > MAX_BYTES:
        raise BadInput(f"{origin} is larger than the limit of {MAX_BYTES // 1024} KiB for a recipe")
    try:
        return yaml.load(decode(text, origin) if isinstance(text, bytes) else text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark: Any = error.problem_mark
        line = mark.buffer.splitlines()[mark.line]
        hint = "; indent with spaces" if "\t" in line else "; quote text that holds braces" if ": {" in line else ""
        begun = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise BadInput(f"{origin}, line {mark.line + 1}: not valid YAML: {error.problem}{begun}{hint}") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # The last three: `!!int x` and its kin.
        raise BadInput(f"{origin} is not valid YAML: {error}") from None


class _Loader(yaml.SafeLoader):
    """YAML in which a value is text unless nothing is lost by reading it otherwise.

    So `007`, `1.10` and `no` reach the schema as written, and it makes numbers and flags where it expects them.
    """

    PLAIN: ClassVar = {
        "null": "~|null|Null|NULL|",
        "bool": "true|True|TRUE|false|False|FALSE",
        "int": "0|-?[1-9][0-9]{0,17}",
        "float": r"-?(0|[1-9][0-9]{0,5})\.(0|(?!0000)[0-9]{0,7}[1-9])",
        "merge": "<<",
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.depth = self.values = 0
        self.extents: dict[yaml.Node, tuple[int, int]] = {}

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        if kind is not yaml.ScalarNode or not implicit[0]:
            return super().resolve(kind, value, implicit)
        return "tag:yaml.org,2002:" + next(
            (tag for tag, form in self.PLAIN.items() if re.fullmatch(form, value)), "str"
        )

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Measures the document as it will be once aliases are expanded, without expanding them."""
        event, before = self.peek_event(), self.values
        self._require(self.depth < MAX_NESTING, f"it is nested past the limit of {MAX_NESTING} levels", event)
        self.depth += 1
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        if isinstance(event, yaml.AliasEvent):
            self._require(node in self.extents, "an alias refers to what holds it", event)
            values, height = self.extents[node]
            self.values += values
            self._require(self.depth + height <= MAX_NESTING, f"aliases nest past the limit of {MAX_NESTING}", event)
        else:
            self.values += 1
            self.extents[node] = (
                self.values - before,
                1 + max((self.extents[n][1] for n in self._inside(node)), default=0),
            )
        self._require(
            self.values <= MAX_VALUES, f"with aliases expanded it passes the limit of {MAX_VALUES:,} values", event
        )
        return node

    def _inside(self, node: Any) -> list[yaml.Node]:
        if not isinstance(node, yaml.MappingNode):
            return node.value if isinstance(node, yaml.SequenceNode) else []
        seen = set()
        for key, _ in node.value:
            self._require(isinstance(key, yaml.ScalarNode), "a key must be text", key)
            self._require(key.value not in seen, f"the key '{key.value}' is given twice", key)
            seen.add(key.value)
        return [value for _, value in node.value]

    def _require(self, holds: bool, problem: str, where: Any) -> None:
        if not holds:
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=where.start_mark)


def _read(path: str) -> bytes:
    """No further than the limit, in case a data file was given by mistake."""
    with open(path, "rb") if store.is_local(path) else store.filesystem(path).open(path) as file:
        return file.read(MAX_BYTES + 1)


def _from_here(location: Any) -> Any:
    is_path = isinstance(location, str) and store.is_local(location)
    return os.path.abspath(os.path.expanduser(location)) if is_path else location


def assign(values: Any, dotted: str, value: Any) -> None:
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
        else:  # An alias may share it with another key.
            values[key] = copy.copy(values[key])
        values = values[key]


def explain(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    message = problem["msg"].removeprefix("Value error, ")
    if not isinstance(problem["input"], dict | list):
        message += f" (got {problem['input']!r:.200})"
    return f"{key}: {message}" if key else message
