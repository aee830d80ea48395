"""Reading the tensors of a checkpoint's files, on disk, gs:// or the Hub, each only when it is asked for."""

import json
import math
import zipfile
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tpu_engine.errors import BadInput
from tpu_engine.models.spec.quantized_formats import QUANTIZED_REMEDY
from tpu_engine.storage import hub, store

DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
"""A weight may have these types. Each stands under the name of safetensors, with that of NumPy."""
READABLE_DTYPES = DTYPES | {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "I64": "int64",
    "I32": "int32",
    "U8": "uint8",
    "BOOL": "bool",
}
ITEM_BYTES = {"F64": 8, "I64": 8, "F32": 4, "I32": 4, "F16": 2, "BF16": 2}
ITEM_BYTES |= dict.fromkeys(("F8_E4M3", "F8_E8M0", "U8", "BOOL"), 1)
TORCH_DTYPES = {"torch.float64": "F64", "torch.float32": "F32", "torch.float16": "F16", "torch.bfloat16": "BF16"}
MAX_HEADER_BYTES = 10**8
SAMPLED_ROWS = 8

ReadRange = Callable[[int, int], bytes | bytearray]


def numpy_dtype(dtype: str) -> np.dtype:
    """Return NumPy's type for a name of safetensors. ml_dtypes comes late, since reading headers needs none."""
    import ml_dtypes  # noqa: F401  It teaches NumPy the types of 8 and 16 bits.

    return np.dtype(READABLE_DTYPES[dtype])


class StoredTensor(NamedTuple):
    """A stored tensor has the type and the shape of a tensor in a file, and functions that read it."""

    uri: str
    dtype: str  # It is spelled as in safetensors.
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    read_rows: Callable[[int, int], np.ndarray] | None = None  # It is set where a part costs less than the whole.
    transpose_of: "StoredTensor | None" = None  # It is set if this is the transpose of the file's tensor.
    read_values: Callable[[int, int], np.ndarray] | None = None  # It reads a range of the flattened values.

    def transpose(self) -> "StoredTensor":
        return StoredTensor(self.uri, self.dtype, self.shape[::-1], lambda: self.read().T, transpose_of=self)

    def rows(self, start: int, stop: int) -> np.ndarray:
        """Read a slice of the first axis. The bounds may reach past either end."""
        start = min(max(start, 0), self.shape[0])
        stop = min(max(stop, start), self.shape[0])
        return self.read_rows(start, stop) if self.read_rows and stop > start else self.read()[start:stop]

    def inner(self, index: int, rows: range) -> "StoredTensor":
        """Select some rows of what lies at one index of the first axis, such as a projection of one expert."""
        shape = (len(rows), *self.shape[2:])
        read_own = self.read_values
        if read_own is None:
            return StoredTensor(
                self.uri, self.dtype, shape, lambda: self.rows(index, index + 1)[0, rows.start : rows.stop]
            )
        offset = (index * self.shape[1] + rows.start) * math.prod(shape[1:])
        return _from_values(self.uri, self.dtype, shape, lambda start, stop: read_own(offset + start, offset + stop))

    def inner_columns(self, index: int, columns: range) -> "StoredTensor":
        """Do what `inner` does, for a tensor whose matrices are transposed."""
        matrix = self.inner(index, range(self.shape[1]))
        selected = slice(columns.start, columns.stop)
        shape = (self.shape[1], len(columns))

        def read_rows(start: int, stop: int) -> np.ndarray:
            return matrix.rows(start, stop)[:, selected]

        return StoredTensor(self.uri, self.dtype, shape, lambda: matrix.read()[:, selected], read_rows).transpose()


def _from_values(
    uri: str, dtype: str, shape: tuple[int, ...], read_values: Callable[[int, int], np.ndarray]
) -> StoredTensor:
    row_size = math.prod(shape[1:])

    def read() -> np.ndarray:
        return read_values(0, math.prod(shape)).reshape(shape)

    def read_rows(start: int, stop: int) -> np.ndarray:
        return read_values(start * row_size, stop * row_size).reshape(stop - start, *shape[1:])

    return StoredTensor(uri, dtype, shape, read, read_rows, read_values=read_values)


class _HeaderEntry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int  # The offsets count from the start of the file.
    end: int


def read_header(uri: str) -> dict[str, StoredTensor]:
    """Open the tensors of a safetensors file. The library's own reader maps whole files, and only local ones."""
    file_size, read_range = _open(uri)
    entries = _header_entries(uri, file_size, read_range)

    def read_values(entry: _HeaderEntry, start: int, stop: int) -> np.ndarray:
        dtype = numpy_dtype(entry.dtype)
        content = read_range(entry.start + start * dtype.itemsize, entry.start + stop * dtype.itemsize)
        return np.frombuffer(content, dtype)

    for name, (dtype, shape, start, end) in entries.items():
        if end > file_size:
            raise BadInput(f"{uri} is cut short: it ends before tensor {name} does")
        if dtype in READABLE_DTYPES and end - start != math.prod(shape) * ITEM_BYTES[dtype]:
            raise BadInput(f"{uri} is damaged: tensor {name} does not have the size of its shape")
    return {
        name: _from_values(uri, entry.dtype, entry.shape, partial(read_values, entry))
        for name, entry in entries.items()
    }


def _open(uri: str) -> tuple[int, ReadRange]:
    """Return a file's size, and a function that reads a range of its bytes."""
    if hub.is_url(uri):
        file = hub.RemoteFile(uri)
        return file.size, file.read
    return store.filesystem(uri).size(uri), partial(store.read_bytes, uri)


def _header_entries(uri: str, file_size: int, read_range: ReadRange) -> dict[str, _HeaderEntry]:
    problem = f"{uri} is not a safetensors file, or is cut short (is it a Git LFS pointer?)"
    if file_size < 8:
        raise BadInput(problem)
    data_start = 8 + int.from_bytes(read_range(0, 8), "little")
    if data_start > min(file_size, MAX_HEADER_BYTES):
        raise BadInput(problem)
    text = read_range(8, data_start)
    entries = {}
    try:
        header = json.loads(text)
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            entries[name] = _HeaderEntry(entry["dtype"], tuple(entry["shape"]), data_start + start, data_start + end)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise BadInput(problem) from None
    return entries


def read_pickle(uri: str) -> dict[str, StoredTensor]:
    """Open the tensors of a PyTorch .bin file. `weights_only` keeps the file from running code."""
    try:
        import torch
    except ImportError:
        raise BadInput(f"{uri} is a PyTorch pickle; to read it, install the extra podtune[torch]") from None
    path = store.local_file(uri)
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        facts = {name: (str(tensor.dtype), tuple(tensor.shape)) for name, tensor in tensors.items()}
    except Exception as error:  # A damaged pickle can raise anything.
        raise BadInput(f"{uri} is cut short, or holds more than tensors ({type(error).__name__})") from None

    def read(tensor: Any) -> np.ndarray:
        as_bytes = tensor.detach().contiguous().view(torch.uint8).numpy()  # NumPy has no bfloat16 of its own.
        return as_bytes.view(numpy_dtype(TORCH_DTYPES[str(tensor.dtype)]))

    return {
        name: StoredTensor(uri, TORCH_DTYPES.get(dtype, dtype), shape, partial(read, tensors[name]))
        for name, (dtype, shape) in facts.items()
    }


class Weight(NamedTuple):
    """One of our weights is filled by these stored tensors, each at its index in the stack. None is read yet."""

    shape: tuple[int, ...]
    parts: dict[tuple[int, ...], StoredTensor]
    source_dtype: str | None = None  # It had this type before an adapter changed it.

    @property
    def dtype(self) -> np.dtype:
        """The weight's type is the 16-bit type that all its parts have, or else float32."""
        dtypes = {part.dtype for part in self.parts.values()}
        return numpy_dtype(dtypes.pop() if dtypes in ({"F16"}, {"BF16"}) else "F32")


def read_tensors(uri: str) -> dict[str, StoredTensor]:
    return read_pickle(uri) if uri.endswith(".bin") else read_header(uri)


def check_tensor(name: str, tensor: StoredTensor, shape: tuple[int, ...]) -> None:
    if tensor.dtype not in DTYPES:
        raise BadInput(f"{tensor.uri}: {name} is {tensor.dtype}; {QUANTIZED_REMEDY}")
    if tensor.shape != shape:
        raise BadInput(f"{tensor.uri}: {name} has shape {tensor.shape}, and config.json implies {shape}")


def sampled_rows(table: StoredTensor) -> np.ndarray:
    """Read a few rows from the start, the middle and the end of a table, in float32."""
    starts = (0, table.shape[0] // 2, table.shape[0] - SAMPLED_ROWS)
    return np.concatenate([table.rows(start, start + SAMPLED_ROWS) for start in starts]).astype(np.float32)


def differ(tables: list[StoredTensor]) -> bool:
    """Tell from a few rows whether some tables differ. That finds a head that trained apart, as all its rows move."""
    if len(tables) < 2 or any(table.dtype not in DTYPES or len(table.shape) != 2 for table in tables):
        return False
    first, *rest = map(sampled_rows, tables)
    return not all(np.array_equal(first, rows) for rows in rest)
