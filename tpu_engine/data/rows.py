"""The stored form of prepared data, and its reader.

`tokens.npy` holds a record for each token, row after row. `examples.npy` holds the token at which each example
starts, and `rows.npy` the example at which each row starts; both end with the total. Where rows are prompts,
`notes.npy` holds the bytes of a JSON object for each, and `note_starts.npy` where each begins. With images,
`patches.npy` and `places.npy` hold an entry for each image token, and `image_rows.npy` where each row begins.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from tpu_engine import store
from tpu_engine.errors import PodtuneError

FORMAT = 1
# The file names its own fields, and `take` returns all that it finds, so a method can add one.
TOKEN = np.dtype([("ids", "<i4"), ("supervised", "?"), ("branches", "i1")])
IMAGE_TILE = 32  # Tokens, whose patches fill one tile of an attention kernel.


class Rows:
    def __init__(self, uri: str) -> None:
        if (manifest := store.sealed(uri, FORMAT)) is None:
            raise PodtuneError(f"the prepared data at {uri} is missing or incomplete; run the same command again")
        self.digest: str = manifest["digest"]
        self._pixels, self._sides = manifest.get("pixels"), manifest.get("sides", {})
        self._arrays = {
            name.removesuffix(".npy"): np.asarray(np.load(store.local_file(store.join(uri, name)), mmap_mode="r"))
            for name in manifest["files"]
            if name.endswith(".npy")
        }
        self._tokens, self._examples, self._rows = (self._arrays[name] for name in ("tokens", "examples", "rows"))
        self.lengths: np.ndarray = np.diff(self._examples[self._rows])
        self.width = int(self.lengths.max())

    def __len__(self) -> int:
        return len(self.lengths)

    def note(self, index: int) -> dict[str, Any]:
        """A prompt's `prompt`, its reference `answer` or None, and its row's other `columns`."""
        start, end = self._arrays["note_starts"][index : index + 2]
        return json.loads(self._arrays["notes"][start:end].tobytes())

    def take(self, indices: Sequence[int] | np.ndarray, width: int) -> dict[str, np.ndarray]:
        """The rows as `[len(indices), width]` arrays, padded on the right. Index -1 is a row of padding."""
        tokens = np.zeros((len(indices), width), self._tokens.dtype)
        positions, segments = np.zeros((2, *tokens.shape), np.int32)
        for row, index in enumerate(indices):
            if index == -1:
                continue
            bounds = self._examples[self._rows[index] : self._rows[index + 1] + 1]
            size, lengths = bounds[-1] - bounds[0], np.diff(bounds)
            tokens[row, :size] = self._tokens[bounds[0] : bounds[-1]]
            segments[row, :size] = np.repeat(np.arange(len(lengths)) + 1, lengths)
            positions[row, :size] = _positions(tokens["branches"][row, :size], bounds[:-1] - bounds[0], lengths)
        columns = {name: tokens[name] for name in tokens.dtype.names or ()}
        widened = {
            name: part.astype(np.int32 if part.dtype.kind == "i" else part.dtype) for name, part in columns.items()
        }
        extras = self._take_sides(tokens["supervised"], segments) | self._take_images(indices)
        return {**widened, "positions": positions, "segments": segments, **extras}

    def _take_sides(self, supervised: np.ndarray, segments: np.ndarray) -> dict[str, np.ndarray]:
        """For a model with an encoder, as `attention.Tokens.sides` has them."""
        found, in_target = {}, supervised | np.roll(supervised, -1, axis=1)
        for name, most in self._sides.items():
            inside = (segments > 0) & (in_target == (name == "target_at"))
            places = np.argsort(~inside, axis=1, kind="stable")[:, : most + -most % 16].astype(np.int32)
            found[name] = np.where(np.take_along_axis(inside, places, axis=1), places, -1)
        return found

    def _take_images(self, indices: Sequence[int] | np.ndarray) -> dict[str, np.ndarray]:
        """As `attention.Images` has them, padded to the row with the most, so that every batch has one shape."""
        if not self._pixels:
            return {}
        stored, stored_places, starts = (self._arrays[name] for name in ("patches", "places", "image_rows"))
        mean, spread = (np.reshape(self._pixels[name], (-1, 1, 1)).astype(np.float32) for name in ("mean", "spread"))
        _, each, channels, _, pixels = stored.shape
        most = -(-int(np.diff(starts).max()) // IMAGE_TILE) * IMAGE_TILE
        patches = np.zeros((len(indices), most, each, channels, self._pixels["frames"], pixels), np.float32)
        places = np.zeros((len(indices), most, 3), np.int32)
        for row, index in enumerate(indices):
            if index != -1:
                first, end = starts[index : index + 2]
                patches[row, : end - first] = (stored[first:end] * np.float32(self._pixels["scale"]) - mean) / spread
                places[row, : end - first] = stored_places[first:end]
        return {"patches": patches.reshape(len(indices), most, each, -1), "places": places}


def _positions(branches: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """From 0 in each example, with every branch carrying on from the end of the shared prompt."""
    index = np.arange(len(branches))
    is_first = np.diff(branches, prepend=0) != 0
    is_first[starts] = True
    in_branch = index - np.maximum.accumulate(index * is_first)
    shared = np.repeat(np.add.reduceat(branches == 0, starts, dtype=np.int64), lengths)
    return in_branch + shared * (branches > 0)
