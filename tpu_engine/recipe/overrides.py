"""Finding the keys that an override resets without naming them."""

from collections.abc import Iterator, Mapping
from typing import Any


def reset_warnings(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> list[str]:
    """A sentence for each override that replaces a whole section of `values`, and so drops some of its keys."""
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
