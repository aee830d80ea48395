"""Writing the .npy files of prepared data, and naming their content."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from tpu_engine.storage import store


class ArrayWriter:
    """Writes arrays into a folder. Its digest covers their values, in the order in which they were written."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._hash = hashlib.sha256()

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()[:16]

    def write(self, name: str, values: np.ndarray) -> None:
        self._hash.update(values.data)
        with store.writing(store.join(self.folder, f"{name}.npy")) as path, open(path, "wb") as file:
            np.save(file, values)

    def write_chunks(self, name: str, descr: Any, shape: tuple[int, ...], chunks: Iterable[bytes]) -> None:
        """Write an array that may not fit in memory. `descr` is its type, as a .npy header has it."""
        with store.writing(store.join(self.folder, f"{name}.npy")) as path, open(path, "wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": shape})
            for chunk in chunks:
                self._hash.update(chunk)
                file.write(chunk)
