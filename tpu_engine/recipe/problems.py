"""Pydantic's errors become lines that name the key, and whether the recipe or an override is at fault."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, get_args

from pydantic_core import ErrorDetails

from tpu_engine.recipe.hints.unknown_keys import UnknownKey
from tpu_engine.recipe.schema import Recipe
from tpu_engine.recipe.section import Section


def explain(problem: ErrorDetails) -> str:
    """Turn one of pydantic's errors into a line that names the key."""
    key = ".".join(map(str, problem["loc"]))
    return _without_credentials(f"{key}: {_message(problem)}" if key else _message(problem))


def blame(problem: ErrorDetails, origin: str, overrides: Sequence[str], own_problems: Sequence[ErrorDetails]) -> str:
    """Explain an error, and say where to mend it. `own_problems` are those that the recipe has without overrides."""
    path = _path(problem)
    holding = [key for key in overrides if _starts_with(path, key.split("."))]
    if holding:
        return _of_override(holding[-1], problem)
    if any(_path(own) == path and own["msg"] == problem["msg"] for own in own_problems):
        return f"{origin}: {explain(problem)}"
    within = [key for key in overrides if _starts_with(key.split("."), path)]
    if within and _unknown_key(problem):
        return _of_override(within[-1], problem)
    # The keys may each be right, and not go together.
    related = within or [key for key in overrides if key.split(".")[:1] == path[:1]]
    if not related:
        return f"{origin}: {explain(problem)}"
    return f"{origin}, with the override of {_without_credentials(' and '.join(related)):.200}: {explain(problem)}"


def _of_override(key: str, problem: ErrorDetails) -> str:
    is_deeper = len(problem["loc"]) > len(key.split("."))
    detail = explain(problem) if is_deeper else _without_credentials(_message(problem))
    return f"the override of {_without_credentials(key):.200}: {detail}"


def _message(problem: ErrorDetails) -> str:
    if unknown := _unknown_key(problem):
        return unknown.describe(_other_places(_path(problem)))
    message = problem["msg"].removeprefix("Value error, ")
    may_be_secret = not {"env", "secrets"}.isdisjoint(problem["loc"][:2]) or "api_key_variable" in problem["loc"]
    if isinstance(problem["input"], dict | list) or may_be_secret:
        return message
    return f"{message} (got {_without_credentials(repr(problem['input'])):.200})"


def _unknown_key(problem: ErrorDetails) -> UnknownKey | None:
    error = problem.get("ctx", {}).get("error")
    return error if isinstance(error, UnknownKey) else None


def _path(problem: ErrorDetails) -> list[str]:
    """Return the parts of the key that is at fault."""
    path = [str(part) for part in problem["loc"]]
    unknown = _unknown_key(problem)
    return [*path, unknown.key] if unknown else path


def _starts_with(parts: list[str], start: list[str]) -> bool:
    """Compare two keys. A lone item may be written without its list, and so without its index."""
    if not (any(map(str.isdigit, parts)) and any(map(str.isdigit, start))):
        parts = [part for part in parts if not part.isdigit()]
        start = [part for part in start if not part.isdigit()]
    return parts[: len(start)] == start


def _other_places(path: list[str]) -> list[str]:
    """List the recipe's keys that have the same name as this misplaced one.

    A word such as `type` means something else in a far section, so it counts only at the top or further down.
    """
    *section, name = path
    namesakes = [key for key in _dotted_keys(Recipe) if key.rpartition(".")[2] == name]
    return [key for key in namesakes if "_" in name or key == name or _starts_with(key.split("."), section)]


def _dotted_keys(annotation: Any, prefix: str = "") -> Iterator[str]:
    """Yield every key of the sections in a type, at every depth."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        for name, field in annotation.model_fields.items():
            yield prefix + name
            yield from _dotted_keys(field.annotation, f"{prefix}{name}.")
    for argument in get_args(annotation):
        yield from _dotted_keys(argument, prefix)


def _without_credentials(text: str) -> str:
    """Return the text without the login and the query of a URL in it."""
    before, separator, url = text.partition("://")
    if "@" in url:
        url = "***@" + url.rpartition("@")[2]
    return before + separator + re.sub(r"\?[^\s']+", "?***", url)
