"""Reads one data file, in the format that its name says."""

from collections.abc import Iterator
from typing import IO

from tpu_engine.data.columns import named_columns, plain
from tpu_engine.data.readers.columnar import read_columnar
from tpu_engine.data.readers.jsonfiles import read_json
from tpu_engine.data.readers.tables import read_delimited, read_workbook
from tpu_engine.data.readers.textfiles import lines, open_text, undecoded
from tpu_engine.data.record import Record, Remark
from tpu_engine.errors import BadInput
from tpu_engine.recipe.data import ROLE_OF, DataSource
from tpu_engine.storage import store

TEXT_FORMATS = ("jsonl", "ndjson", "json", "csv", "tsv", "txt")
FORMATS = (*TEXT_FORMATS, "xlsx", "parquet", "arrow")


def format_of(name: str) -> str | None:
    """The suffix that says how a file is read, if it is one of `FORMATS`."""
    name = name.lower()
    allowed = TEXT_FORMATS if name.endswith(".gz") else FORMATS
    _, dot, suffix = name.removesuffix(".gz").rpartition(".")
    return suffix if dot and suffix in allowed else None


def read_file(uri: str, source: DataSource) -> Iterator[Record | Remark]:
    """The file's rows, after a remark on whatever had to be worked out in order to read them."""
    path = store.local_file(uri)
    kind = format_of(uri)
    known = {*ROLE_OF, *map(plain, named_columns(source))}
    if kind == "xlsx":
        yield from read_workbook(path, source.config, known)
    elif kind in ("parquet", "arrow"):
        yield from read_columnar(path, kind)
    else:
        with open_text(path, source.encoding) as file:
            if not file.encoding.startswith("utf-8"):
                yield Remark(f"it was read as {file.encoding}")
            if kind in ("csv", "tsv"):
                yield from read_delimited(file, known)
            elif kind == "txt":
                yield from _read_txt(file, known)
            else:
                yield from read_json(file)


def _read_txt(file: IO[str], known: set[str]) -> Iterator[Record | Remark]:
    """A row for each line, unless it is a table that Excel saved as "Unicode Text"."""
    header = next(lines(file), "").rstrip("\n").split("\t")
    file.seek(0)
    if header[0].startswith('{"'):
        raise BadInput("it looks like JSON, which would be trained on as it stands; name it .jsonl")
    if len(known & set(map(plain, header))) > 1:
        yield from read_delimited(file, known)
        return
    for number, line in enumerate(lines(file), 1):
        if line.strip():
            yield Record(number, undecoded(line) or {"text": line.rstrip("\n")})
