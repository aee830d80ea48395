"""A key that its section does not have is answered with what to write in its place, if anything."""

import difflib
from collections.abc import Sequence

from tpu_engine.recipe.hints.foreign_keys import hint_for
from tpu_engine.recipe.hints.unsupported_keys import why_unsupported

ALL_BUT_RIGHT = 0.85  # One slip in a key leaves at least this ratio in difflib, unless the key is short.
SHORT_KEY = 6
SHORT_KEY_SLIP = 0.75  # Longer keys reach this by chance, as `log_level` does with `log_every`.


class UnknownKey(ValueError):
    """A section raises this for a key that is not among its `known` ones."""

    def __init__(self, key: str, known: list[str]) -> None:
        self.key = key
        self.known = known
        super().__init__(self.describe())

    def describe(self, places: Sequence[str] = ()) -> str:
        """Say what is wrong with the key. `places` are the recipe's dotted keys for which it may have been meant."""
        if reason := why_unsupported(self.key.lower()):
            return f"'{self.key}' is not supported, so take it out. {reason}"
        return f"unknown key '{self.key}'; {_hint(self.key.lower(), self.known, places)}"


def _hint(key: str, known: list[str], places: Sequence[str]) -> str:
    """Give the surest hint first: a slip, another tool's key, a key of another section, and then one that is alike."""
    if "." in key:
        return "only an override is written with dots; in a file, each part is nested under the one before"
    if slips := difflib.get_close_matches(key, known, n=1, cutoff=ALL_BUT_RIGHT):
        return f"did you mean '{slips[0]}'?"
    if foreign := hint_for(key):
        return foreign
    if places:
        named = [place if "." in place else f"the top-level {place}" for place in places]
        return f"did you mean {' or '.join(named)}?"
    alike = [name for name in known if key in name.split("_")]
    if not alike and len(key) <= SHORT_KEY:
        alike = difflib.get_close_matches(key, known, n=1, cutoff=SHORT_KEY_SLIP)
    if alike:
        return f"did you mean {' or '.join(map(repr, alike))}?"
    return f"podtune has no such setting. The keys here are {', '.join(known) or 'none'}"
