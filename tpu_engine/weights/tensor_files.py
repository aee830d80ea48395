"""The tensors in a checkpoint's file, on disk or gs://, each read only when it is asked for."""

import json
import math
import zipfile
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tpu_engine import store
from tpu_engine.errors import BadInput

DTYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
TORCH_DTYPES = {"torch.float64": "F64", "torch.float32": "F32", "torch.float16": "F16", "torch.bfloat16": "BF16"}


class Stored(NamedTuple):
    uri: str
    dtype: str
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    def transpose(self) -> "Stored":
        return self._replace(shape=self.shape[::-1], read=lambda: self.read().T)


def read_header(uri: str) -> dict[str, Stored]:
    """safetensors' own reader maps whole files, and only local ones."""
    size = store.filesystem(uri).size(uri)
    start = 8 + int.from_bytes(store.read_bytes(uri, 0, 8), "little")
    try:
        header = json.loads(store.read_bytes(uri, 8, start) if start <= min(size, 10**8) else b"")
        header.pop("__metadata__", None)
        spans: dict[str, Any] = {
            name: (e["dtype"], tuple(e["shape"]), *e["data_offsets"]) for name, e in header.items()
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        raise BadInput(f"{uri} is not a safetensors file, or is cut short (is it a Git LFS pointer?)") from None

    def read(dtype: str, shape: tuple[int, ...], first: int, end: int) -> np.ndarray:
        return np.frombuffer(store.read_bytes(uri, start + first, start + end), DTYPES[dtype]).reshape(shape)

    for name, (dtype, shape, first, end) in spans.items():
        if start + end > size:
            raise BadInput(f"{uri} is cut short: it ends before tensor {name} does")
        if dtype in DTYPES and end - first != math.prod(shape) * np.dtype(DTYPES[dtype]).itemsize:
            raise BadInput(f"{uri} is damaged: tensor {name} does not have the size of its shape")
    return {name: Stored(uri, span[0], span[1], partial(read, *span)) for name, span in spans.items()}


def read_pickle(uri: str) -> dict[str, Stored]:
    """A PyTorch .bin file. `weights_only` keeps it from running code."""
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
        return as_bytes.view(DTYPES[TORCH_DTYPES[str(tensor.dtype)]])

    return {
        name: Stored(uri, TORCH_DTYPES.get(dtype, dtype), shape, partial(read, tensors[name]))
        for name, (dtype, shape) in facts.items()
    }
