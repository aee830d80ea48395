"""Read the keys of a message, a part or a call, keeping track of those that nothing has used."""

import functools
import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from tpu_engine.data.columns import is_empty
from tpu_engine.data.record import BadRow
from tpu_engine.errors import BadInput

MAX_UNUSED = 50
INSIDE = "messages."  # In `ignore`, it marks a key inside messages, where a column has the same name.


@functools.lru_cache(1024)
def fold_key(key: str) -> str:
    """Normalise a key for comparison: `toolCalls`, `tool_calls` and `Tool calls` all become `toolcalls`."""
    return re.sub(r"[\s_\ufeff-]+", "", key).lower()


class KeyLog:
    """A log knows which keys a source ignores, and collects its columns and keys that were not used."""

    def __init__(self, ignored: Iterable[str] = ()) -> None:
        self._ignored = set(map(fold_key, ignored))
        self._columns: set[str] = set()
        self._ignored_inside: set[str] = set()
        self.unused: set[str] = set()

    def ignores(self, column: str) -> bool:
        return fold_key(column) in self._ignored

    def ignores_inside(self, key: str) -> bool:
        """Return whether the recipe ignores this key inside messages.

        A name that a column has means only the column.
        """
        key = fold_key(key)
        if INSIDE + key in self._ignored:
            return True
        if key not in self._ignored or key in self._columns:
            return False
        self._ignored_inside.add(key)
        return True

    def name_inside(self, key: str) -> str:
        """Return the name to list in `ignore` for this key inside messages."""
        return INSIDE + key.strip() if fold_key(key) in self._columns else key.strip()

    def add_columns(self, names: Iterable[str]) -> None:
        for name in names:
            if fold_key(name) in self._ignored_inside:
                raise BadInput(
                    f"{name} is a column here and not in the rows before, so `ignore: [{name}]` could mean the column "
                    f"or what messages hold; for the column alone, give the first row `{name}` too, as null; "
                    f"for both, write `ignore: [{name}, {INSIDE}{name}]`"
                )
            self._columns.add(fold_key(name))

    def add_unused(self, path: str) -> None:
        if len(self.unused) < MAX_UNUSED:
            self.unused.add(re.sub(r"\[\d+\]", "[]", path)[:200])


class Entry(NamedTuple):
    key: str
    """The key is spelled as it was written."""
    value: Any


class Fields:
    """This holds an object's keys, each of which is taken once.

    `place` says where the row has the object, such as `messages[2]`.
    """

    def __init__(self, value: Any, place: str, log: KeyLog) -> None:
        if not isinstance(value, dict):
            raise BadRow("bad_messages", f"{place} is not an object")
        self.place = place
        self.log = log
        self._left = {fold_key(key): Entry(key, item) for key, item in value.items() if item is not None}

    def has(self, name: str) -> bool:
        return name in self._left

    def peek(self, name: str) -> Any:
        """Return the value of a normalised name without taking it."""
        return self._left[name].value if name in self._left else None

    def take(self, *names: str) -> Any:
        """Take the value of the first of these normalised names that has one, and any other that has the same."""
        found = None
        for name in names:
            if name in self._left and (is_empty(found) or self._left[name].value == found):
                found = self._left.pop(name).value
        return found

    def take_unignored(self, names: Collection[str]) -> list[Entry]:
        """Take those of these normalised names that have a value, unless the recipe ignores them."""
        wanted = [name for name in self._left if name in names and not self.log.ignores_inside(name)]
        entries = [self._left.pop(name) for name in wanted]
        return [entry for entry in entries if not is_empty(entry.value)]

    def inner(self, value: Any, name: str) -> "Fields":
        return Fields(value, f"{self.place}.{name}", self.log)

    def left(self) -> list[str]:
        """Return the keys that have a value, and have not been taken."""
        return [entry.key for entry in self._left.values() if not is_empty(entry.value)]

    def report_unused(self) -> None:
        for key in self.left():
            self.log.add_unused(f"{self.place}.{key}")
