"""Measure how large Arrow's and Parquet's values are once each row has its own copy, without making the copies."""

from typing import IO, Any

import numpy as np

from tpu_engine.data.record import check_expansion

VALUE_BYTES = 8  # Any value counts for so many bytes, beside its text.
ROWS_MEASURED_AT_ONCE = 1024
DICTIONARY_GROWTH = 2**23


def check_parquet(file: IO[bytes], file_size: int) -> None:
    """Refuse a file that would expand past the limit. Its metadata counts a dictionary's entry once."""
    import pyarrow.parquet as pq

    metadata = pq.read_metadata(file)
    if not metadata.num_columns:  # There is nothing to measure, and Arrow would divide by the batch size below.
        return
    groups = range(metadata.num_row_groups)
    columns = range(metadata.num_columns)
    texts = [column for column in columns if metadata.schema.column(column).physical_type == "BYTE_ARRAY"]
    table = pq.ParquetFile(file, metadata=metadata, read_dictionary=texts, buffer_size=2**20, pre_buffer=False)
    for group in groups:  # Reading no rows raises for damaged metadata, on which `column` would abort the process.
        next(table.reader.iter_batches(0, [group], use_threads=False), None)
    chunks = {(group, column): metadata.row_group(group).column(column) for group in groups for column in columns}
    widths = [max(VALUE_BYTES, metadata.schema.column(column).length) for column in columns]
    sizes = {
        (group, column): chunk.total_uncompressed_size + chunk.num_values * widths[column]
        for (group, column), chunk in chunks.items()
    }
    total = sum(sizes.values())
    check_expansion(total, file_size)

    for (group, column), chunk in chunks.items():
        if column in texts and any("DICTIONARY" in encoding for encoding in chunk.encodings):
            batches = table.reader.iter_batches(ROWS_MEASURED_AT_ONCE, [group], [column], use_threads=False)
            total += max(0, _dictionary_part(batches, file_size) - sizes[group, column])
            check_expansion(total, file_size)


def _dictionary_part(batches: Any, file_size: int) -> int:
    """Return the expanded size of a column's first pages, which are all that can refer to its dictionary.

    Arrow adds the values of later pages to the dictionary, so once that grows, the metadata tells the rest.
    """
    total = 0
    first_size = None
    for batch in batches:
        total += batch_bytes(batch, file_size)
        first_size = first_size or batch.get_total_buffer_size()
        if batch.get_total_buffer_size() > first_size + DICTIONARY_GROWTH:
            break
    return total


def batch_bytes(batch: Any, file_size: int) -> int:
    check_expansion(len(batch), file_size)
    return int(sum(_value_bytes(column, file_size).sum() for column in batch.columns))


def _value_bytes(array: Any, file_size: int) -> np.ndarray:
    """Return the expanded size of each value, as floats, which cannot overflow."""
    import pyarrow as pa
    import pyarrow.compute as pc

    check_expansion(len(array) * VALUE_BYTES, file_size)  # Nulls and runs take no room, however many they are.
    kind = array.type
    sizes = np.full(len(array), float(VALUE_BYTES))
    if not len(array):
        return sizes
    if isinstance(array, pa.ExtensionArray):
        return _value_bytes(array.storage, file_size)
    if isinstance(array, pa.StringViewArray | pa.BinaryViewArray):  # A view is 16 bytes, and starts with its length.
        lengths = np.frombuffer(array.buffers()[1], "<u4", 4 * (array.offset + len(array)))[::4]
        return sizes + lengths[array.offset :]
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return sizes + _numbers(pc.binary_length(array))
    if pa.types.is_fixed_size_binary(kind):
        return sizes + kind.byte_width
    if pa.types.is_dictionary(kind):
        entries = np.append(_value_bytes(array.dictionary, file_size), VALUE_BYTES)
        indices = _numbers(array.indices.drop_null())
        if ((indices < 0) | (indices >= len(array.dictionary))).any():
            raise pa.ArrowInvalid("a value refers to an entry that its dictionary lacks")
        return entries[_numbers(array.indices, null=-1)]
    if pa.types.is_run_end_encoded(kind):
        runs = _numbers(array.run_ends).searchsorted(array.offset + np.arange(len(array)), side="right")
        return _value_bytes(array.values, file_size)[runs]
    if pa.types.is_struct(kind):
        return sum((_value_bytes(array.field(i), file_size) for i in range(kind.num_fields)), sizes)
    if pa.types.is_union(kind):  # Each value may be the largest of any member.
        return sizes + max(_value_bytes(array.field(i), file_size).max(initial=0) for i in range(kind.num_fields))
    if pa.types.is_nested(kind):
        starts, ends = _list_bounds(array)
        before = np.concatenate([[0], _value_bytes(array.values, file_size).cumsum()])
        return sizes + before.take(ends, mode="clip") - before.take(starts, mode="clip")
    return sizes


def _list_bounds(array: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return where each list starts and ends among `array.values`."""
    import pyarrow as pa

    if isinstance(array, pa.FixedSizeListArray):
        offsets = (array.offset + np.arange(len(array) + 1)) * array.type.list_size
    else:
        offsets = _numbers(array.offsets)
    if isinstance(array, pa.ListViewArray | pa.LargeListViewArray):
        return offsets, offsets + _numbers(array.sizes)
    return offsets[:-1], offsets[1:]


def _numbers(array: Any, null: int = 0) -> np.ndarray:
    return array.cast("int64").fill_null(null).to_numpy()
