"""Parquet and Arrow, read a few rows at a time."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tpu_engine.data.record import MAX_ROW_CHARS, Record, check_expansion, too_large
from tpu_engine.errors import BadInput

ROWS_AT_ONCE = 256


def read_columnar(path: Path, kind: str) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with open(path, "rb") as file:
            if kind == "parquet":
                table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                groups = map(table.metadata.row_group, range(table.num_row_groups))
                check_expansion(sum(group.total_byte_size for group in groups), path.stat().st_size)
                yield from read_batches(table.iter_batches(ROWS_AT_ONCE))
            elif file.peek(6).startswith(b"ARROW1"):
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
        for start in range(0, len(batch), ROWS_AT_ONCE):
            part = batch.slice(start, ROWS_AT_ONCE)
            is_large = part.nbytes > MAX_ROW_CHARS
            for row in part.to_pylist():
                number += 1
                if is_large and len(json.dumps(row, ensure_ascii=False, default=lambda _: "")) > MAX_ROW_CHARS:
                    raise too_large(number)
                yield Record(number, {name: _without_nulls(cell) for name, cell in row.items()})


def _without_nulls(value: Any) -> Any:
    """The value less its null fields. Arrow gives each object those of all the others, and a template prints them."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
