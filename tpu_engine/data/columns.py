"""Find a row's cells by the names that people give them, and fill a source's template from those."""

import json
import re
from typing import Any

from tpu_engine.data.record import BadRow, Row
from tpu_engine.recipe.data import DataSource

_SWITCHES = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def as_text(value: Any, name: str) -> str:
    """Return a cell as text. A number becomes the text that it was written as."""
    if isinstance(value, str):
        return value
    if isinstance(value, list | dict | bytes):
        raise BadRow("not_text", f"{name} is a {type(value).__name__}, not text")
    if value is None:
        return ""
    return json.dumps(value) if isinstance(value, bool) else str(value)


def as_json(value: Any) -> str:
    """Return any value as JSON text. Parquet has dates and bytes too, which become strings."""
    return json.dumps(value, ensure_ascii=False, default=str)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def as_bool(value: Any) -> bool | None:
    """Parse true or false, as JSON or a spreadsheet writes them, or as 1 or 0. Return None for anything else."""
    if isinstance(value, int | float):
        return bool(value) if value in (0, 1) else None
    return _SWITCHES.get(value.strip().lower()) if isinstance(value, str) else None


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def from_json(value: Any, name: str) -> Any:
    """Parse the value if it is text, which must be JSON. Tables, and some data sets, hold lists and objects so."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadRow("bad_messages", f"{name} is text, and not JSON: {value[:60]!r}") from None


def maybe_from_json(value: Any) -> Any:
    """Return the list or object that the value holds as JSON text, or else the value itself."""
    if not (isinstance(value, str) and value.startswith(("[", "{"))):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


_PLACEHOLDER = re.compile(r"\{\{(?P<literal>\w[\w .-]*)\}\}|\{(?P<column>\w[\w .-]*)\}")


def fold_name(name: Any) -> str:
    """Normalise a column's name, removing the case, spaces and byte-order mark that people's files add."""
    return re.sub(r"[\s_-]+", "_", str(name).replace("\ufeff", "").strip().lower())


def named_columns(source: DataSource) -> list[str]:
    """Return the columns that the source's settings mention."""
    placeholders = [match["column"] for text in source.template.values() for match in _PLACEHOLDER.finditer(text)]
    return [*source.columns.values(), *filter(None, placeholders), *(source.languages or ())]


def cell(row: Row, name: str) -> Any:
    """Return the row's cell in the column `name`, in any case. The name `a.b` reaches inside the column `a`."""
    if name in row:
        return row[name]
    by_folded_name = {fold_name(key): value for key, value in row.items()}
    if fold_name(name) in by_folded_name:
        return by_folded_name[fold_name(name)]
    outer, _, inner = name.partition(".")
    inside = by_folded_name.get(fold_name(outer))
    if isinstance(inside, dict):
        return cell(inside, inner)
    raise BadRow("missing_column", f"there is no column {name!r}; the columns are {', '.join(map(str, row))[:300]}")


def check_where(row: Row, where: dict[str, str]) -> None:
    """Raise `BadRow` for a row that lacks one of the values that the source's `where` asks for."""
    for name, wanted in where.items():
        value = cell(row, name)
        switch = as_bool(wanted)
        is_same = as_text(value, name).strip() == wanted if switch is None else as_bool(value) == switch
        if not is_same:
            raise BadRow("filtered", f"{name} is {value!r:.60}, and the source's `where` asks for {wanted}")


def fill_template(template: str, row: Row) -> str:
    """Put the row's cells into the template. The languages of a `translation` column count as columns."""
    if isinstance(row.get("translation"), dict):
        row = row | row["translation"]

    def fill(match: re.Match[str]) -> str:
        if match["literal"]:
            return "{" + match["literal"] + "}"
        value = cell(row, match["column"])
        if isinstance(value, list | dict):
            return as_json(value)
        return as_text(value, match[0])

    return _PLACEHOLDER.sub(fill, template)
