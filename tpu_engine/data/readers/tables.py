"""Read CSV, TSV and xlsx files as people save them.

Every cell is text: nothing is taken for a number or a missing value.
"""

import csv
import datetime
import itertools
import re
import statistics
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from tpu_engine.data.columns import fold_name
from tpu_engine.data.readers.text import lines
from tpu_engine.data.record import MAX_ROW_CHARS, BadLine, BadRow, Record, Remark, check_expansion
from tpu_engine.errors import BadInput

DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
HEAD = 40  # The header is looked for in this many rows.


def read_delimited(file: IO[str], known: set[str]) -> Iterator[Record | Remark]:
    """Yield the rows of a CSV or TSV file. `known` holds the useful column names, which tell a header from a title."""
    csv.field_size_limit(MAX_ROW_CHARS)
    start = list(itertools.islice(lines(file), 10 * HEAD))
    file.seek(0)
    delimiter = max(DELIMITERS, key=lambda delimiter: _delimiter_score(delimiter, start, known))
    if delimiter in ";|":
        yield Remark(f"cells are parted by {DELIMITERS[delimiter]}")
    is_spaced = _is_followed_by_space(delimiter, start[:HEAD])
    if is_spaced:
        yield Remark("the space after each separator was skipped")
    reader = csv.reader(lines(file), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    yield from _under_header(_split(reader), known)


def _delimiter_score(delimiter: str, start: list[str], known: set[str]) -> tuple[int, int]:
    """Rank a delimiter by how many known names, and then how many cells, the header has when it is split there."""
    head = [cells for cells in itertools.islice(csv.reader(start, delimiter=delimiter), HEAD) if _count_filled(cells)]
    if not head:
        return 0, 0
    header = head[_header_index(head, known)]
    return _count_known(header, known), _count_filled(header)


def _is_followed_by_space(delimiter: str, start: list[str]) -> bool:
    """Return whether the second cell starts with a space in the first row, and in most of the others."""
    rows = csv.reader(start, delimiter=delimiter)
    spaced = [cells[1].startswith(" ") for cells in rows if _count_filled(cells[1:2])]
    return bool(spaced) and spaced[0] and statistics.mean(spaced) > 0.7


def _split(reader: Any) -> Iterator[Record]:
    """Yield each row of a `csv.reader` as its list of cells."""
    while True:
        line = reader.line_num + 1
        try:
            yield Record(line, next(reader))
        except StopIteration:
            return
        except csv.Error as error:
            problem = f'a cell that opens with a quote must end with one, and a quote inside it is written "" ({error})'
            if reader.line_num > line:  # It has swallowed other rows, and there is no telling how many.
                raise BadLine(line, problem) from None
            yield Record(line, BadRow("bad_quotes", problem))


def read_workbook(path: Path, sheet: str | None, known: set[str]) -> Iterator[Record | Remark]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            check_expansion(sum(entry.file_size for entry in archive.infolist()), path.stat().st_size)
        with open(path, "rb") as file:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            worksheet = _sheet(book.worksheets, sheet, known)
            if len(book.worksheets) > 1:
                yield Remark(f"the sheet '{worksheet.title}' was read")
            yield from _under_header(_cells(worksheet), known)
    except (zipfile.BadZipFile, KeyError, SyntaxError, ValueError, OSError) as error:
        raise BadInput(f"it is not a readable xlsx workbook: {error}") from None


def _sheet(sheets: list[Any], name: str | None, known: set[str]) -> Any:
    """Return the sheet of this name or, without a name, the only sheet that looks like data."""
    if name:
        found = [worksheet for worksheet in sheets if fold_name(worksheet.title) == fold_name(name)]
    else:
        heads = {worksheet: [row.value for row in itertools.islice(_cells(worksheet), HEAD)] for worksheet in sheets}
        found = [worksheet for worksheet in sheets if any(_count_known(cells, known) for cells in heads[worksheet])]
        found = found or [worksheet for worksheet in sheets if any(map(_count_filled, heads[worksheet]))] or sheets[:1]
    if len(found) != 1:
        titles = [worksheet.title for worksheet in sheets]
        raise BadInput(f"its sheets are {', '.join(titles)}; give the source one of them, as in `config: {titles[0]}`")
    return found[0]


def _cells(worksheet: Any) -> Iterator[Record]:
    worksheet.reset_dimensions()  # Some writers state a wrong size, and rows past it would be lost.
    return (Record(line, [_shown(cell) for cell in row]) for line, row in enumerate(worksheet.iter_rows(), 1))


def _shown(cell: Any) -> str:
    """Return the cell as the spreadsheet shows it, for plain, zero-padded, fixed-point and percent formats."""
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _shown_number(value, cell.number_format or "")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return "" if value is None else re.sub(r"(_x000D_|\r)\n?", "\n", str(value))


def _shown_number(value: float, number_format: str) -> str:
    parts = re.fullmatch(r"0+(?:\.(?P<decimals>0+))?(?P<percent>%?)", number_format)
    if not parts:
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    if parts["percent"]:
        value *= 100
    width = len(number_format.removesuffix("%"))
    return f"{value:0{width}.{len(parts['decimals'] or '')}f}{parts['percent']}"


def _count_filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _count_known(cells: list[str], known: set[str]) -> int:
    return len({fold_name(cell) for cell in cells if len(cell) < 200} & known)


def _header_index(head: list[list[str]], known: set[str]) -> int:
    """Find the header, which is the first row as wide as the table, unless another has more known names."""
    width = statistics.median_low(map(_count_filled, head[len(head) // 2 :]))
    first = next(i for i, cells in enumerate(head) if _count_filled(cells) >= width)
    best = max(range(len(head)), key=lambda i: _count_known(head[i], known))
    needed = 1 if best <= first or width == 1 else 2
    return best if _count_known(head[best], known) >= needed else first


def _under_header(rows: Iterator[Record], known: set[str]) -> Iterator[Record | Remark]:
    """Find the header among lists of cells, and yield the rows below it by column name."""
    rows = (row for row in rows if isinstance(row.value, BadRow) or _count_filled(row.value))
    head = list(itertools.islice(rows, HEAD))
    readable = [row for row in head if not isinstance(row.value, BadRow)]
    if not readable:
        yield from itertools.chain(head, rows)
        return
    header = readable[_header_index([row.value for row in readable], known)]
    names = [cell.strip() for cell in header.value]
    folded_names = [fold_name(name) for name in names]
    if twice := [name for name in names if fold_name(name) in known and folded_names.count(fold_name(name)) > 1]:
        raise BadLine(header.line, f"the header has the column '{twice[0]}' twice")
    if header is not head[0]:
        yield Remark(f"the header is on line {header.line}, and what is above it was skipped")
    width = max(i for i, name in enumerate(names, 1) if name)
    for line, cells in itertools.chain(head[head.index(header) + 1 :], rows):
        if isinstance(cells, BadRow):
            yield Record(line, cells)
        elif _count_filled(cells[width:]):
            problem = (
                f"it has {len(cells)} cells under a header of {width}; a cell that holds the separator needs quotes"
            )
            yield Record(line, BadRow("extra_cells", problem))
        elif [cell.strip() for cell in cells] == names:
            yield Record(line, BadRow("repeated_header", "it repeats the header"))
        else:
            yield Record(line, {name: cell for name, cell in itertools.zip_longest(names, cells, fillvalue="") if name})
