"""Read one data file, in the format that its name says."""

import os
from collections.abc import Iterable, Iterator
from typing import IO

from tpu_engine.data.columns import fold_name, named_columns
from tpu_engine.data.readers.columnar import read_columnar
from tpu_engine.data.readers.json import read_json
from tpu_engine.data.readers.tables import read_delimited, read_workbook
from tpu_engine.data.readers.text import lines, open_text
from tpu_engine.data.record import MAX_ROW_CHARS, BadRow, Record, Remark, ShareRead, too_large
from tpu_engine.errors import BadInput
from tpu_engine.recipe.data import ROLE_OF, DataSource
from tpu_engine.recipe.decoding import NotText
from tpu_engine.storage import store

TEXT_FORMATS = ("jsonl", "ndjson", "json", "csv", "tsv", "txt")
FORMATS = (*TEXT_FORMATS, "xlsx", "parquet", "arrow")
DOCUMENT_SUFFIXES = ("md", "markdown", "mdx", "rst", "txt", "text")
ROWS_BETWEEN_REPORTS = 64
ENCODING_REMEDY = "save the file as UTF-8, or in a recipe give the source its `encoding`, such as cp1252 or utf-16-le"


def is_document(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith(tuple(f".{suffix}" for suffix in DOCUMENT_SUFFIXES))


def format_of(name: str) -> str | None:
    """Return the suffix that says how a file is read, or None if it is not one of `FORMATS`."""
    name = name.lower()
    allowed = TEXT_FORMATS if name.endswith(".gz") else FORMATS
    _, dot, suffix = name.removesuffix(".gz").rpartition(".")
    return suffix if dot and suffix in allowed else None


def read_file(uri: str, source: DataSource) -> Iterator[Record | Remark | ShareRead]:
    """Yield a file's rows, with reports of progress and remarks on whatever had to be guessed to read them."""
    path = store.local_file(uri)
    kind = "document" if source.documents else format_of(uri)
    known = {*ROLE_OF, *map(fold_name, named_columns(source))}
    if kind == "xlsx":
        yield from read_workbook(path, source.config, known)
    elif kind in ("parquet", "arrow"):
        yield from read_columnar(path, kind)
    else:
        try:
            with open_text(path, source.encoding) as file:
                yield from _with_progress(_read_text(file, kind, known), file, path.stat().st_size)
        except NotText as error:
            if not (source.documents and error.has_zeros):
                raise BadInput(f"{error}; {ENCODING_REMEDY}") from None
            # A glob of documents may also match files that are no text at all.
            yield Record(1, BadRow("bad_encoding", f"{error}. If it is text, {ENCODING_REMEDY}"))


def _with_progress(items: Iterable[Record | Remark], file: IO[str], size: int) -> Iterator[Record | Remark | ShareRead]:
    """Yield the items and, now and then, the share that is read.

    That goes by the position on disk, which suits gzip.
    """
    for count, item in enumerate(items, 1):
        yield item
        if count % ROWS_BETWEEN_REPORTS == 0:
            yield ShareRead(os.lseek(file.fileno(), 0, os.SEEK_CUR) / max(size, 1))


def _read_text(file: IO[str], kind: str | None, known: set[str]) -> Iterable[Record | Remark]:
    if kind == "document":
        return [_read_document(file)]
    if kind in ("csv", "tsv"):
        return read_delimited(file, known)
    return _read_txt(file, known) if kind == "txt" else read_json(file, known)


def _read_document(file: IO[str]) -> Record:
    text = file.read(MAX_ROW_CHARS + 1).removeprefix("\ufeff")
    if len(text) > MAX_ROW_CHARS:
        raise too_large(1)
    return Record(1, {"text": text})


def _read_txt(file: IO[str], known: set[str]) -> Iterator[Record | Remark]:
    """Yield a row for each line of a .txt file, unless it is a table that Excel saved as "Unicode Text"."""
    header = next(lines(file), "").rstrip("\n").split("\t")
    file.seek(0)
    if header[0].startswith('{"'):
        raise BadInput("it looks like JSON, which would be trained on as it stands; name it .jsonl")
    if len(known & set(map(fold_name, header))) > 1:
        yield from read_delimited(file, known)
        return
    for number, line in enumerate(lines(file), 1):
        if line.strip():
            yield Record(number, {"text": line.rstrip("\n")})
