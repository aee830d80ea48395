"""JSON Lines, and JSON arrays of any size, read a row at a time with the line on which each starts."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from tpu_engine.data.readers.textfiles import lines, too_large, undecoded
from tpu_engine.data.record import MAX_NESTING, MAX_ROW_CHARS, BadRow, Record
from tpu_engine.errors import BadInput

_GAP = re.compile(r"[\s,\ufeff]*")
_WRAPPER = re.compile(r'\{\s*"(?:data|rows|records|items|examples|train)"\s*:\s*\[')
_TOO_DEEP = f"it is nested past the limit of {MAX_NESTING} levels"


class _Written(float):
    """A number that remembers its spelling, because the answer `2.50` is not the answer `2.5`."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


class _Repeats(dict[str, Any]):
    """An object that had a key twice. Raising instead would lose our place in an array."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    made = dict(pairs)
    return made if len(made) == len(pairs) else _Repeats(made)


# pandas writes NaN for an empty cell. Not strict, so that a tab typed in a string is a tab.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_float=_Written, parse_constant=lambda _: None, strict=False
)


def read_json(file: IO[str]) -> Iterator[Record]:
    """The content says which form it is, because both are saved under both suffixes."""
    head = file.read(2**16).lstrip().lstrip("\ufeff")
    file.seek(0)
    first, _, rest = head.partition("\n")
    is_spread = first.strip() == "{" or re.match(r'\s+"', rest)
    is_array = head.startswith("[") and not rest.lstrip().startswith("[")
    return _read_values(file) if is_array or is_spread or _WRAPPER.match(head) else _read_lines(file)


def _read_lines(file: IO[str]) -> Iterator[Record]:
    for number, line in enumerate(lines(file), 1):
        if not (line := line.strip()):
            continue
        try:
            yield Record(number, _checked(_DECODER.decode(line.removesuffix(",")), line))
        except ValueError as error:
            problem = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            yield Record(number, BadRow("invalid_json", f"it is not valid JSON: {problem}"))
        except RecursionError:
            yield Record(number, BadRow("too_deep", _TOO_DEEP))


def _read_values(file: IO[str]) -> Iterator[Record]:
    """The items of an array, or objects one after another. A syntax error is fatal: no next row can be found."""
    text, at, line, closers = file.read(2**20), 0, 1, ""
    for step in itertools.count():
        while True:
            start = _GAP.match(text, at).end()  # type: ignore[union-attr]
            line, at = line + text.count("\n", at, start), start
            if len(text) - at > 64 or not (more := file.read(2**20)):
                break
            text, at = text[at:] + more, 0
        if at == len(text):
            if closers:
                raise BadInput(f"line {line}: the file ends before its closing ']', so it may have been cut short")
            return
        if step == 0 and (opening := _WRAPPER.match(text, at) or re.compile(r"\[").match(text, at)):
            end, closers = opening.end(), "]" if opening[0] == "[" else "]}"
        elif closers and text[at] == closers[0]:
            end, closers = at + 1, closers[1:]
        else:
            value, text, at, end = _value(file, text, at, line)
            yield Record(line, _checked(value, text[at:end]))
        line, at = line + text.count("\n", at, end), end


def _value(file: IO[str], text: str, at: int, line: int) -> tuple[Any, str, int, int]:
    """The value at `text[at]`, reading on if it is not all there; then the text, and where the value lies in it."""
    while True:
        try:
            value, end = _DECODER.raw_decode(text, at)
            return value, text, at, end
        except RecursionError:
            raise BadInput(f"line {line}: {_TOO_DEEP}") from None
        except ValueError as error:
            position, problem = getattr(error, "pos", at), getattr(error, "msg", str(error))
            is_cut = problem.startswith("Unterminated") or position > len(text) - 16
            if is_cut and len(text) - at > MAX_ROW_CHARS:
                raise too_large(line) from None
            if not is_cut or not (more := file.read(2**20)):
                line += text.count("\n", at, position)
                raise BadInput(f"line {line}: it is not valid JSON: {problem}") from None
            text, at = text[at:] + more, 0


def _checked(value: Any, text: str) -> Any:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if not (level := [item for item in level if isinstance(item, dict | list)]):
            return undecoded(text) or ({"messages": value} if isinstance(value, list) else value)
        if _Repeats in map(type, level):
            return BadRow("invalid_json", "an object in it has the same key twice")
        level = [inner for item in level for inner in (item.values() if isinstance(item, dict) else item)]
    return BadRow("too_deep", _TOO_DEEP)
