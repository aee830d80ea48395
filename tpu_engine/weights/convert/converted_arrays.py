"""A converted model's weights: Orbax arrays, in pieces that any host can write without a word to the others.

A piece is one object, a shard in Zarr 3's words. It is there whole or not at all, so a listing tells what is done.
Inside, it is cut into chunks as FSDP shards the weight, and a device reads only its own, by ranges.
Each chunk ends in a checksum, which whoever reads it checks.
"""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorstore as ts

from tpu_engine.models.spec.shapes import Spec
from tpu_engine.storage import orbax_internals, store
from tpu_engine.weights.files.read import Weight

PLAN_DIGEST = "layout.digest"
"""This file of a converted model holds a digest of the pieces' shapes and of the files that they came from."""
PIECES = 256  # A large model has at least this many, so that memory and lost work stay in proportion to its size.
MIN_PIECE_BYTES = 2**20
MAX_PIECE_BYTES = 2**28
CHUNKS_IN_PIECE = 64
MIN_CHUNK_SIZE = 2**14
TENSORS_AT_ONCE = 4  # A piece may hold hundreds of small experts, each of which is a request.


@dataclass(frozen=True)
class ConvertedArray:
    """An array stores one weight, cut into pieces and chunks of these shapes."""

    name: str
    weight: Weight
    piece_shape: tuple[int, ...]
    chunk_shape: tuple[int, ...]

    def pieces(self) -> list["ArrayPiece"]:
        counts = [math.ceil(size / step) for size, step in zip(self.weight.shape, self.piece_shape, strict=True)]
        return [ArrayPiece(self, position) for position in itertools.product(*map(range, counts))]

    def metadata(self) -> dict[str, Any]:
        """Return the content of the array's zarr.json. Weights barely compress, so they are stored as they are."""
        raw = {"name": "bytes", "configuration": {"endian": "little"}}
        sharding = {
            "chunk_shape": list(self.chunk_shape),
            "codecs": [raw, {"name": "crc32c"}],
            "index_codecs": [raw, {"name": "crc32c"}],
            "index_location": "start",
        }
        return {
            "shape": list(self.weight.shape),
            "data_type": self.weight.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(self.piece_shape)}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        }

    def spec(self, folder: str) -> dict[str, Any]:
        """Return the specification with which tensorstore opens the array in `folder`."""
        path = store.join(folder, self.name)
        return {
            "driver": "zarr3",
            "kvstore": {"driver": "file", "path": path} if store.is_local(path) else path,
            "metadata": self.metadata(),
            "store_data_equal_to_fill_value": True,  # A piece of zeros must not look like one that is missing.
        }


@dataclass(frozen=True)
class ArrayPiece:
    """A piece is the part of an array that one host writes at once, as one object in the store."""

    array: ConvertedArray
    position: tuple[int, ...]  # This is its index in the grid of the array's pieces.

    @property
    def path(self) -> str:
        """The piece's object has this path, relative to the weights' folder."""
        return f"{self.array.name}/c.{'.'.join(map(str, self.position))}"

    @property
    def spans(self) -> list[range]:
        """The piece covers these indices of each axis."""
        axes = zip(self.position, self.array.piece_shape, self.array.weight.shape, strict=True)
        return [range(number * step, min((number + 1) * step, size)) for number, step, size in axes]

    @property
    def size(self) -> int:
        """The piece's values take this many bytes."""
        return math.prod(map(len, self.spans)) * self.array.weight.dtype.itemsize

    def write(self, folder: str) -> None:
        array = ts.open(self.array.spec(folder), open=True, assume_metadata=True).result()
        region = array[tuple(slice(span.start, span.stop) for span in self.spans)]
        region.write(self._read(), can_reference_source_data_indefinitely=True).result()

    def _read(self) -> np.ndarray:
        weight = self.array.weight
        stacked = _stacked_axes(weight)
        rows = self.spans[stacked]
        shape = [len(span) for span in self.spans]
        indices = itertools.product(*self.spans[:stacked])
        with ThreadPoolExecutor(TENSORS_AT_ONCE) as pool:
            tensors = list(pool.map(lambda index: weight.parts[index].rows(rows.start, rows.stop), indices))
        values = np.stack(tensors) if len(tensors) > 1 else tensors[0]
        return values.astype(weight.dtype, copy=False).reshape(shape)


def plan_arrays(weights: dict[str, Weight], specs: dict[str, Spec]) -> list[ConvertedArray]:
    """Cut each weight into pieces. The cuts depend on the model alone, so a conversion resumes on any hosts."""
    total = sum(math.prod(weight.shape) * weight.dtype.itemsize for weight in weights.values())
    piece_bytes = min(max(total // PIECES, MIN_PIECE_BYTES), MAX_PIECE_BYTES)
    arrays = []
    for name, weight in weights.items():
        piece_shape = _piece_shape(weight, piece_bytes)
        arrays.append(ConvertedArray(name, weight, piece_shape, _chunk_shape(piece_shape, specs[name])))
    return arrays


def create_arrays(arrays: list[ConvertedArray], folder: str) -> None:
    """Write the arrays' metadata, after which any host can add pieces."""
    creations = [ts.open(array.spec(folder), open=True, create=True) for array in arrays]
    for creation in creations:
        creation.result()
    orbax_internals.write_tree_metadata(folder, [array.name for array in arrays])


def _stacked_axes(weight: Weight) -> int:
    """Count the leading axes along which a weight stacks tensors: none, the layers, or the layers and the experts."""
    return len(next(iter(weight.parts)))


def _piece_shape(weight: Weight, most_bytes: int) -> tuple[int, ...]:
    """Choose a piece that holds several small tensors, or some rows of a large one if those can be read alone."""
    axes_to_cut = _stacked_axes(weight)
    if all(part.read_rows for part in weight.parts.values()):
        axes_to_cut += 1
    shape = list(weight.shape)
    for axis in range(axes_to_cut):
        while shape[axis] > 1 and math.prod(shape) * weight.dtype.itemsize > most_bytes:
            shape[axis] = math.ceil(shape[axis] / 2)
    return tuple(shape)


def _chunk_shape(piece_shape: tuple[int, ...], spec: Spec) -> tuple[int, ...]:
    """Cut a piece along the axis that FSDP shards, so that a device can read only its own chunks."""
    shape = list(piece_shape)
    if "embed" in spec.axes:
        axis = spec.axes.index("embed")
        wanted_size = max(math.prod(shape) // CHUNKS_IN_PIECE, MIN_CHUNK_SIZE)
        while shape[axis] % 2 == 0 and math.prod(shape) > wanted_size:
            shape[axis] //= 2
    return tuple(shape)


def discard_conversion(converted: str) -> None:
    """Have the next conversion begin anew, with none of the pieces that are there."""
    store.remove(store.join(converted, PLAN_DIGEST))
    store.remove(store.join(converted, store.MANIFEST))
