"""Read Parquet and Arrow files, a few rows at a time."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from tpu_engine.data.readers.expansion import batch_bytes, check_parquet
from tpu_engine.data.record import MAX_ROW_CHARS, BadRow, Record, ShareRead, check_expansion, too_large
from tpu_engine.errors import BadInput

ROWS_AT_ONCE = 256


def read_columnar(path: Path, kind: str) -> Iterator[Record | ShareRead]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    size = path.stat().st_size
    try:
        with open(path, "rb") as file:
            if kind == "parquet":
                check_parquet(file, size)
                table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                batches = table.iter_batches(ROWS_AT_ONCE)
                yield from _with_progress(read_batches(_within_limit(batches, size)), table.metadata.num_rows)
            else:
                for record in read_batches(_within_limit(_arrow_batches(file), size)):
                    yield record
                    if record.line % ROWS_AT_ONCE == 0:
                        yield ShareRead(file.tell() / size)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise BadInput(f"it is not a readable {kind} file: {error}") from None


def _with_progress(records: Iterable[Record], total: int) -> Iterator[Record | ShareRead]:
    """Yield the records and, now and then, what share of the `total` rows has been read."""
    for record in records:
        yield record
        if record.line % ROWS_AT_ONCE == 0:
            yield ShareRead(record.line / max(total, record.line))


def _arrow_batches(file: IO[bytes]) -> Iterable[Any]:
    import pyarrow as pa

    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    if is_stream:
        return pa.ipc.open_stream(file)
    reader = pa.ipc.open_file(file)
    return map(reader.get_batch, range(reader.num_record_batches))


def _within_limit(batches: Iterable[Any], file_size: int) -> Iterator[Any]:
    """Yield the batches, checking the expanded size of each before its values become Python objects."""
    expanded = 0
    for batch in batches:
        batch.validate(full=True)  # Arrow trusts a file's offsets, and a damaged one would crash the process.
        expanded += batch_bytes(batch, file_size)
        check_expansion(expanded, file_size)
        yield batch


def read_batches(batches: Iterable[Any]) -> Iterator[Record]:
    """Yield the rows of Arrow tables or record batches, numbered from 1."""
    number = 0
    for batch in batches:
        for start in range(0, len(batch), ROWS_AT_ONCE):
            part = batch.slice(start, ROWS_AT_ONCE)
            is_large = part.nbytes > MAX_ROW_CHARS
            for row in _python_rows(part):
                number += 1
                if is_large and len(json.dumps(row, ensure_ascii=False, default=lambda _: "")) > MAX_ROW_CHARS:
                    raise too_large(number)
                if not isinstance(row, BadRow):
                    row = {name: _without_nulls(cell) for name, cell in row.items()}
                yield Record(number, row)


def _python_rows(batch: Any) -> list[Any]:
    """Convert a batch to rows. One that Python cannot hold, such as one dated in the year 20,000, is a `BadRow`."""
    try:
        return batch.to_pylist()
    except (ValueError, OverflowError, KeyError) as error:
        if len(batch) == 1:
            return [BadRow("not_a_row", f"a value in it cannot be read: {error}")]
    return [row for i in range(len(batch)) for row in _python_rows(batch.slice(i, 1))]


def _without_nulls(value: Any) -> Any:
    """Remove a value's null fields. Arrow gives each object the fields of all others, and a template prints them."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
