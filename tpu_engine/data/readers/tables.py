"""CSV, TSV and xlsx as people save them. Every cell is text: nothing is taken for a number or a missing value."""

import csv
import datetime
import itertools
import re
import statistics
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from tpu_engine.data.layouts import plain
from tpu_engine.data.readers.textfiles import check_expansion, lines, undecoded
from tpu_engine.data.record import MAX_ROW_CHARS, BadRow, Record
from tpu_engine.errors import BadInput

DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
HEAD = 40  # The header is looked for in this many rows.


def read_delimited(file: IO[str], known: set[str], notes: list[str]) -> Iterator[Record]:
    """`known` holds the column names that would be of use, by which the header is told from a title."""
    csv.field_size_limit(MAX_ROW_CHARS)
    start = list(itertools.islice(lines(file), 10 * HEAD))
    file.seek(0)

    def merit(delimiter: str) -> tuple[int, int]:
        head = [cells for cells in itertools.islice(csv.reader(start, delimiter=delimiter), HEAD) if _filled(cells)]
        return (_score(head[at := _header(head, known)], known), _filled(head[at])) if head else (0, 0)

    delimiter = max(DELIMITERS, key=merit)
    notes += [f"cells are parted by {DELIMITERS[delimiter]}"] * (delimiter in ";|")
    seconds = [cells[1] for cells in csv.reader(start[:HEAD], delimiter=delimiter) if _filled(cells[1:2])]
    is_spaced = bool(seconds) and seconds[0][0] == " " and statistics.mean(cell[0] == " " for cell in seconds) > 0.7
    notes += ["the space after each separator was skipped"] * is_spaced
    reader = csv.reader(lines(file), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    return _records(_split(reader), known, notes)


def _split(reader: Any) -> Iterator[Record]:
    while True:
        line = reader.line_num + 1
        try:
            cells = next(reader)
            yield Record(line, undecoded("".join(cells)) or cells)
        except StopIteration:
            return
        except csv.Error as error:
            problem = f'a cell that opens with a quote must end with one, and a quote inside it is written "" ({error})'
            if reader.line_num > line:  # It has swallowed other rows, and there is no telling how many.
                raise BadInput(f"line {line}: {problem}") from None
            yield Record(line, BadRow("bad_quotes", problem))


def read_workbook(path: Path, sheet: str | None, known: set[str], notes: list[str]) -> Iterator[Record]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            check_expansion(sum(entry.file_size for entry in archive.infolist()), path.stat().st_size)
        with open(path, "rb") as file:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            page = _sheet(book.worksheets, sheet, known)
            notes += [f"the sheet '{page.title}' was read"] * (len(book.worksheets) > 1)
            yield from _records(_cells(page), known, notes)
    except (zipfile.BadZipFile, KeyError, SyntaxError, ValueError, OSError) as error:
        raise BadInput(f"it is not a readable xlsx workbook: {error}") from None


def _sheet(pages: list[Any], name: str | None, known: set[str]) -> Any:
    if name:
        found = [page for page in pages if plain(page.title) == plain(name)]
    else:
        heads = {page: [row.value for row in itertools.islice(_cells(page), HEAD)] for page in pages}
        found = [page for page in pages if any(_score(cells, known) for cells in heads[page])]
        found = found or [page for page in pages if any(map(_filled, heads[page]))] or pages[:1]
    if len(found) != 1:
        titles = [page.title for page in pages]
        raise BadInput(f"its sheets are {', '.join(titles)}; give the source one of them, as in `config: {titles[0]}`")
    return found[0]


def _cells(page: Any) -> Iterator[Record]:
    page.reset_dimensions()  # Some writers state a wrong size, and rows past it would be lost.
    return (Record(line, [_shown(cell) for cell in row]) for line, row in enumerate(page.iter_rows(), 1))


def _shown(cell: Any) -> str:
    """The cell as the spreadsheet shows it, for plain, zero-padded, fixed-point and percent formats."""
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if not (form := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format or "")):
            return f"{value:.15g}" if isinstance(value, float) else str(value)
        places = len(form[2] or "")
        return f"{value * (100 if form[3] else 1):0{len(form[1]) + places + bool(places)}.{places}f}{form[3]}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return "" if value is None else re.sub(r"(_x000D_|\r)\n?", "\n", str(value))


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _score(cells: list[str], known: set[str]) -> int:
    return len({plain(cell) for cell in cells if len(cell) < 200} & known)


def _header(head: list[list[str]], known: set[str]) -> int:
    """The first row that is as wide as the table, unless another has more of the names that we know."""
    width = statistics.median_low(map(_filled, head[len(head) // 2 :]))
    first = next(i for i, cells in enumerate(head) if _filled(cells) >= width)
    best = max(range(len(head)), key=lambda i: _score(head[i], known))
    needed = 1 if best <= first or width == 1 else 2
    return best if _score(head[best], known) >= needed else first


def _records(rows: Iterator[Record], known: set[str], notes: list[str]) -> Iterator[Record]:
    rows = (row for row in rows if isinstance(row.value, BadRow) or _filled(row.value))
    head = list(itertools.islice(rows, HEAD))
    readable = [row for row in head if not isinstance(row.value, BadRow)]
    if not readable:
        yield from itertools.chain(head, rows)
        return
    header = readable[_header([row.value for row in readable], known)]
    names = [cell.strip() for cell in header.value]
    if twice := [name for name in names if plain(name) in known and list(map(plain, names)).count(plain(name)) > 1]:
        raise BadInput(f"line {header.line}: the header has the column '{twice[0]}' twice")
    notes += [f"the header is on line {header.line}, and what is above it was skipped"] * (header is not head[0])
    width = max(i for i, name in enumerate(names, 1) if name)
    for line, cells in itertools.chain(head[head.index(header) + 1 :], rows):
        if isinstance(cells, BadRow):
            yield Record(line, cells)
        elif _filled(cells[width:]):
            problem = (
                f"it has {len(cells)} cells under a header of {width}; a cell that holds the separator needs quotes"
            )
            yield Record(line, BadRow("extra_cells", problem))
        elif [cell.strip() for cell in cells] == names:
            yield Record(line, BadRow("repeated_header", "it repeats the header"))
        else:
            yield Record(line, {name: cell for name, cell in itertools.zip_longest(names, cells, fillvalue="") if name})
