"""Read JSON Lines, and JSON arrays of any size, a row at a time with the line on which each starts."""

import json
import re
from collections.abc import Collection, Iterator
from typing import IO, Any

from tpu_engine.data.columns import fold_name
from tpu_engine.data.conversations.messages import SPEAKERS
from tpu_engine.data.readers.text import lines
from tpu_engine.data.record import MAX_NESTING, MAX_ROW_CHARS, BadLine, BadRow, Record, Remark, Row, too_large

_GAP = re.compile(r"[\s,\ufeff]*")
_WRAPPERS = ("data", "rows", "records", "items", "examples", "train", "instances", "samples")
_ROWS_START = re.compile(r'\[\s*(?![\s"\d])')
_LIST_OF_LISTS = re.compile(r"\[\s*\[")
_CHUNK = 2**20
_TOO_DEEP = f"it is nested past the limit of {MAX_NESTING} levels"


class _SpelledFloat(float):
    """This number remembers its spelling, because the answer `2.50` is not the answer `2.5`."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


class _HasRepeatedKey(Row):
    """This type marks an object that had a key twice. Raising instead would lose our place in an array."""


def _object(pairs: list[tuple[str, Any]]) -> Row:
    made = dict(pairs)
    return made if len(made) == len(pairs) else _HasRepeatedKey(made)


# pandas writes NaN for an empty cell. The decoder is not strict, so that a tab typed in a string is a tab.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_float=_SpelledFloat, parse_constant=lambda _: None, strict=False
)


def read_json(file: IO[str], known: Collection[str] = ()) -> Iterator[Record | Remark]:
    """Yield the file's rows. Its content says how they are laid out, because each way is saved under every suffix.

    `known` holds the useful column names, which tell a row with a list in it from an object around all the rows.
    """
    if wrapper := _find_wrapper(file, known):
        return _read_wrapped(file, wrapper)
    file.seek(0)
    head = file.read(2**16).lstrip("\ufeff").lstrip()
    file.seek(0)
    first_line, _, rest = head.partition("\n")
    if not head.startswith("["):
        is_indented = first_line.strip() == "{" or re.match(r'\s+"', rest)
        return _read_values(file, is_array=False) if is_indented else _read_lines(file)
    if _LIST_OF_LISTS.match(head):
        return _read_values(file, is_array=True)
    if first_line.rstrip(", \t").endswith("]") and rest.lstrip().startswith("["):
        return _read_lines(file)
    return _read_values(file, is_array=not _starts_with_message(file, known))


def _starts_with_message(file: IO[str], known: Collection[str]) -> bool:
    """Return whether the file's first list is one conversation. Otherwise its items are the rows."""
    cursor = _Cursor(file)
    cursor.skip_gap()
    cursor.take("[")
    first = next(cursor.items(), Record(1, None)).value
    file.seek(0)
    if not isinstance(first, dict) or any(fold_name(key) in known for key in first):
        return False
    has_speaker = str(first.get("role", first.get("from"))).lower() in SPEAKERS
    return has_speaker and first.keys() in ({"role", "content"}, {"from", "value"})


def _read_lines(file: IO[str]) -> Iterator[Record]:
    for number, line in enumerate(lines(file), 1):
        line = line.strip()
        if not line:
            continue
        try:
            yield Record(number, _as_row(_DECODER.decode(line.removesuffix(","))))
        except ValueError as error:
            problem = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            yield Record(number, BadRow("invalid_json", f"it is not valid JSON: {problem}"))
        except RecursionError:
            yield Record(number, BadRow("too_deep", _TOO_DEEP))


def _read_values(file: IO[str], is_array: bool) -> Iterator[Record]:
    """Yield the items of an array, or values one after another.

    A syntax error is fatal, since no next row can be found after it.
    """
    # ijson would give no row's line, refuse pandas' NaN and a typed tab, and forget how a number was spelled.
    cursor = _Cursor(file)
    cursor.skip_gap()
    if is_array and cursor.take("["):
        yield from cursor.items()
    while cursor.skip_gap():
        yield cursor.take_row()


def _find_wrapper(file: IO[str], known: Collection[str]) -> str | None:
    """Return the key that holds the rows, if the file is one object with a list of them and no column of its own."""
    cursor = _Cursor(file)
    wrapper = None
    try:
        for key in cursor.members():
            if fold_name(key) in known:
                return None
            if wrapper is None and key in _WRAPPERS and cursor.is_at_rows():
                wrapper = key
            cursor.skip_value()
    except BadLine:  # Reading the rows will report it.
        return wrapper
    return None if cursor.skip_gap() else wrapper


def _read_wrapped(file: IO[str], wrapper: str) -> Iterator[Record | Remark]:
    file.seek(0)
    cursor = _Cursor(file)
    others = []
    for key in cursor.members():
        if key == wrapper and cursor.take("["):
            yield from cursor.items()
        else:
            others.append(key)
            cursor.skip_value()
    if others:
        yield Remark(
            f"the rows are in {wrapper!r}, and these keys were not read: {', '.join(map(ascii, others))[:300]}"
        )


class _Cursor:
    """A cursor is a position in a JSON file, of which only the next part is in memory."""

    def __init__(self, file: IO[str]) -> None:
        self.file = file
        self.text = ""
        self.at = 0
        self.line = 1

    def move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.at, position)
        self.at = position

    def take(self, character: str) -> bool:
        """Step over `character` if it comes next."""
        is_next = self.text.startswith(character, self.at)
        if is_next:
            self.at += 1
        return is_next

    def skip_gap(self) -> bool:
        """Step over spaces and commas, and return whether anything follows them."""
        while True:
            if gap := _GAP.match(self.text, self.at):
                self.move_to(gap.end())
            if len(self.text) - self.at > 64 or not self._read_more():
                return self.at < len(self.text)

    def items(self) -> Iterator[Record]:
        """Yield the items of the array whose `[` was just taken."""
        while not self._closes("]"):
            yield self.take_row()

    def members(self) -> Iterator[str]:
        """Yield the keys of the object that comes next, if one does. After each, the caller steps over its value."""
        if not (self.skip_gap() and self.take("{")):
            return
        while not self._closes("}"):
            key, end = self._decode()
            self.move_to(end)
            if not (isinstance(key, str) and self.skip_gap() and self.take(":")):
                raise BadLine(self.line, "it is not valid JSON: a key and a colon should come here")
            self.skip_gap()
            yield key

    def is_at_rows(self) -> bool:
        """Return whether an array comes next that does not start with text or a number."""
        return _ROWS_START.match(self.text, self.at) is not None

    def skip_value(self) -> None:
        """Step over the next value. An array may be larger than any row, so it goes an item at a time."""
        if not self.take("["):
            self.move_to(self._decode()[1])
            return
        while not self._closes("]"):
            self.move_to(self._decode()[1])

    def _closes(self, bracket: str) -> bool:
        if not self.skip_gap():
            raise BadLine(self.line, f"the file ends before its closing '{bracket}', so it may have been cut short")
        return self.take(bracket)

    def take_row(self) -> Record:
        value, end = self._decode()
        record = Record(self.line, _as_row(value))
        self.move_to(end)
        return record

    def _decode(self) -> tuple[Any, int]:
        """Return the next value and where it ends, reading more of the file until all of the value is there."""
        while True:
            try:
                return _DECODER.raw_decode(self.text, self.at)
            except RecursionError:
                raise BadLine(self.line, _TOO_DEEP) from None
            except ValueError as error:
                position = getattr(error, "pos", self.at)
                problem = getattr(error, "msg", str(error))
                is_cut = problem.startswith("Unterminated") or position > len(self.text) - 16
                if is_cut and len(self.text) - self.at > MAX_ROW_CHARS:
                    raise too_large(self.line) from None
                if not is_cut or not self._read_more():
                    self.move_to(position)
                    raise BadLine(self.line, f"it is not valid JSON: {problem}") from None

    def _read_more(self) -> bool:
        more = self.file.read(_CHUNK)
        if more:
            self.text = self.text[self.at :] + more
            self.at = 0
        return bool(more)


def _as_row(value: Any) -> Any:
    """Return the row that a JSON value stands for, or the `BadRow` that says why it is none.

    A list is a conversation.
    """
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return {"messages": value} if isinstance(value, list) else value
        if _HasRepeatedKey in map(type, containers):
            return BadRow("invalid_json", "an object in it has the same key twice")
        level = [inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)]
    return BadRow("too_deep", _TOO_DEEP)
