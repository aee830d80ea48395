"""Reads one data file, in the format that its name says."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tpu_engine import store
from tpu_engine.data.layouts import named_columns, plain
from tpu_engine.data.readers.jsonfiles import read_json
from tpu_engine.data.readers.tables import read_delimited, read_workbook
from tpu_engine.data.readers.textfiles import check_expansion, lines, open_text, too_large, undecoded
from tpu_engine.data.record import MAX_ROW_CHARS, Record
from tpu_engine.errors import BadInput
from tpu_engine.recipe.data import ROLE_OF, DataSource

TEXT_FORMATS = ("jsonl", "ndjson", "json", "csv", "tsv", "txt")
FORMATS = (*TEXT_FORMATS, "xlsx", "parquet", "arrow")


def format_of(name: str) -> str | None:
    _, dot, suffix = name.lower().removesuffix(".gz").rpartition(".")
    return suffix if dot and suffix in (TEXT_FORMATS if name.lower().endswith(".gz") else FORMATS) else None


def read_file(uri: str, source: DataSource, notes: list[str]) -> Iterator[Record]:
    """Adds to `notes` whatever had to be worked out in order to read it."""
    path, kind = store.local_file(uri), format_of(uri)
    known = {*ROLE_OF, *map(plain, named_columns(source))}
    if kind == "xlsx":
        yield from read_workbook(path, source.config, known, notes)
        return
    if kind in ("parquet", "arrow"):
        yield from _read_columnar(path, kind)
        return
    with open_text(path, source.encoding) as file:
        notes += [f"it was read as {file.encoding}"] * (not file.encoding.startswith("utf-8"))
        if kind == "txt":
            header = next(lines(file), "").rstrip("\n").split("\t")
            file.seek(0)
            if header[0].startswith('{"'):
                raise BadInput("it looks like JSON, which would be trained on as it stands; name it .jsonl")
            kind = "tsv" if len(known & set(map(plain, header))) > 1 else kind  # Excel's "Unicode Text".
        if kind in ("csv", "tsv"):
            yield from read_delimited(file, known, notes)
        elif kind == "txt":
            numbered = ((number, line) for number, line in enumerate(lines(file), 1) if line.strip())
            yield from (Record(number, undecoded(line) or {"text": line.rstrip("\n")}) for number, line in numbered)
        else:
            yield from read_json(file)


def _read_columnar(path: Path, kind: str) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with open(path, "rb") as file:
            if kind == "parquet":
                table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                groups = map(table.metadata.row_group, range(table.num_row_groups))
                check_expansion(sum(group.total_byte_size for group in groups), path.stat().st_size)
                yield from read_batches(table.iter_batches(256))
            elif file.peek(6)[:6] == b"ARROW1":
                reader = pa.ipc.open_file(file)
                yield from read_batches(map(reader.get_batch, range(reader.num_record_batches)))
            else:
                yield from read_batches(pa.ipc.open_stream(file))
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise BadInput(f"it is not a readable {kind} file: {error}") from None


def read_batches(batches: Iterable[Any]) -> Iterator[Record]:
    """The rows of Arrow tables or record batches."""
    number = 0
    for batch in batches:
        for start in range(0, len(batch), 256):
            part = batch.slice(start, 256)
            is_large = part.nbytes > MAX_ROW_CHARS
            for row in part.to_pylist():
                number += 1
                if is_large and len(json.dumps(row, ensure_ascii=False, default=lambda _: "")) > MAX_ROW_CHARS:
                    raise too_large(number)
                yield Record(number, row | {k: _without_nulls(v) for k, v in row.items() if isinstance(v, list | dict)})


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the fields of all the others, as nulls, and a template would print them."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
