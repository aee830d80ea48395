"""Read and write the arrays in which prepared data is stored.

`tokens.npy` holds a record for each token, row after row. `examples.npy` holds the token at which each example
starts, and `rows.npy` the example at which each row starts; both end with the total. For rewards and metrics,
`notes.npy` holds the bytes of a JSON object for each example, and `note_starts.npy` where each begins. Where sources
have names, `sets.npy` holds that of each held-out example. `images/stored.py` reads the
arrays of images.
"""

import hashlib
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NotRequired, TypedDict

import numpy as np

from tpu_engine.data.audit.records import ImageFigures
from tpu_engine.data.conversations.messages import Message
from tpu_engine.data.images.columns import image_columns
from tpu_engine.data.images.patches import PlacedImage, as_prompt, place
from tpu_engine.data.images.stored import ImageFacts, StoredImages
from tpu_engine.data.record import Row
from tpu_engine.errors import PodtuneError
from tpu_engine.storage import store

FORMAT = 1
# The file names its own fields, and `take` returns all that it finds, so a method can add one.
TOKEN = np.dtype([("ids", "<i4"), ("supervised", "?"), ("branches", "i1")])


class PromptNote(TypedDict):
    """A note is what rewards and metrics are told of a prompt."""

    prompt: str | list[Message]
    answer: str | None
    columns: Row
    """These are the row's other columns. A prepared prompt has all of them."""
    images: NotRequired[list[str]]
    """These name the prompt's images, for each of which it has a tag."""


class ManifestExtras(TypedDict, total=False):
    """A manifest also holds these for a model with an encoder or with images."""

    sides: dict[str, int]
    """This is the most tokens that a row gives to the encoder, and to the decoder."""
    image_facts: ImageFacts
    images: ImageFigures


class Rows:
    """This reads the packed rows of one side of prepared data, through a memory map."""

    def __init__(self, uri: str) -> None:
        manifest = store.sealed(uri, FORMAT)
        if manifest is None:
            raise PodtuneError(f"the prepared data at {uri} is missing, incomplete or damaged; run the recipe again")
        self.digest: str = manifest["digest"]
        self.notes_digest: str | None = manifest.get("notes_digest")
        self._sides: dict[str, int] = manifest.get("sides", {})
        self._arrays = {
            name.removesuffix(".npy"): np.asarray(np.load(store.local_file(store.join(uri, name)), mmap_mode="r"))
            for name in manifest["files"]
            if name.endswith(".npy")
        }
        self.images = StoredImages(manifest["image_facts"], self._arrays) if "image_facts" in manifest else None
        self._tokens = self._arrays["tokens"]
        self._examples = self._arrays["examples"]
        self._rows = self._arrays["rows"]
        self.lengths: np.ndarray = np.diff(self._examples[self._rows])
        self.width = int(self.lengths.max())

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def examples(self) -> int:
        return len(self._examples) - 1

    @property
    def is_packed(self) -> bool:
        return len(self._examples) > len(self._rows)

    @property
    def usual_example_length(self) -> float:
        """Return the mean, over tokens, of the length of a token's example."""
        lengths = np.diff(self._examples)
        return float(np.average(lengths, weights=lengths))

    def each_example(self) -> Iterator[np.ndarray]:
        """Yield the stored tokens of each example, in order."""
        return (self._tokens[start:end] for start, end in itertools.pairwise(self._examples))

    def noted(self) -> list[int]:
        """Return the indices of the examples with a note.

        Every prompt has one, and so has any held-out example that has the last answer of its row.
        """
        return np.flatnonzero(np.diff(self._arrays.get("note_starts", [0]))).tolist()

    def set_names(self) -> list[str]:
        """Return the name of each example's set, which is empty if it is in none."""
        return self._arrays["sets"].tolist() if "sets" in self._arrays else [""] * self.examples

    def notes(self) -> Iterator[PromptNote]:
        return map(self.note, self.noted())

    def example(self, index: int) -> np.ndarray:
        return self._tokens[self._examples[index] : self._examples[index + 1]]

    def prompt(self, index: int, ids: np.ndarray | None = None) -> list[int]:
        """Return an example as a prompt with its images or, if they are given, the `ids` with which it begins."""
        ids = self.example(index)["ids"] if ids is None else ids
        images = place(ids, self.images.image_id, self.images.of_example(index)) if self.images else []
        return as_prompt(ids.tolist(), images)

    def note(self, index: int) -> PromptNote:
        """Return an example's note. Prompts are never packed, so theirs is also that of the row with this index."""
        start, end = self._arrays["note_starts"][index : index + 2]
        note: PromptNote = json.loads(self._arrays["notes"][start:end].tobytes())
        if "cells" in self._arrays:
            start, end = self._arrays["cell_starts"][index : index + 2]
            note["columns"] |= json.loads(self._arrays["cells"][start:end].tobytes() or "{}")
        return note

    def take(self, indices: Sequence[int] | np.ndarray, width: int) -> dict[str, np.ndarray]:
        """Return these rows as `[len(indices), width]` arrays, padded on the right. Index -1 is a row of padding."""
        tokens = np.zeros((len(indices), width), self._tokens.dtype)
        positions = np.zeros(tokens.shape, np.int32)
        segments = np.zeros(tokens.shape, np.int32)
        for row, index in enumerate(indices):
            if index == -1:
                continue
            bounds = self._examples[self._rows[index] : self._rows[index + 1] + 1]
            size = bounds[-1] - bounds[0]
            lengths = np.diff(bounds)
            tokens[row, :size] = self._tokens[bounds[0] : bounds[-1]]
            segments[row, :size] = np.repeat(np.arange(len(lengths)) + 1, lengths)
            positions[row, :size] = _positions(tokens["branches"][row, :size], bounds[:-1] - bounds[0], lengths)
        extras = self._take_sides(tokens["supervised"], segments) | self._take_images(indices, width)
        return {**as_columns(tokens), "positions": positions, "segments": segments, **extras}

    def _take_sides(self, supervised: np.ndarray, segments: np.ndarray) -> dict[str, np.ndarray]:
        """Return the positions of each row's source and target tokens, padded with -1, for a model with an encoder."""
        found = {}
        in_target = supervised | np.roll(supervised, -1, axis=1)
        for name, most in self._sides.items():
            inside = (segments > 0) & (in_target == (name == "target_at"))
            places = np.argsort(~inside, axis=1, kind="stable")[:, : _round_up(most, 16)].astype(np.int32)
            found[name] = np.where(np.take_along_axis(inside, places, axis=1), places, -1)
        return found

    def _take_images(self, indices: Sequence[int] | np.ndarray, width: int) -> dict[str, np.ndarray]:
        if self.images is None:
            return {}
        rows: list[list[PlacedImage]] = [[] for _ in indices]
        for row, index in zip(rows, indices, strict=True):
            examples = range(*self._rows[index : index + 2]) if index != -1 else range(0)
            for example in examples:
                offset = self._examples[example] - self._examples[examples[0]]
                placed = place(self.example(example)["ids"], self.images.image_id, self.images.of_example(example))
                row += [PlacedImage(image, offset + at) for image, at in placed]
        return image_columns(rows, width, self.images.shape)


def as_columns(tokens: np.ndarray) -> dict[str, np.ndarray]:
    """Return each field of the token records as an array, with integers widened to 32 bits."""
    columns = {name: tokens[name] for name in tokens.dtype.names or ()}
    return {name: part.astype(np.int32 if part.dtype.kind == "i" else part.dtype) for name, part in columns.items()}


def _round_up(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple


def _positions(branches: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return each token's position, from 0 in each example, with every branch carrying on from the shared prompt."""
    index = np.arange(len(branches))
    is_first = np.diff(branches, prepend=0) != 0
    is_first[starts] = True
    in_branch = index - np.maximum.accumulate(np.where(is_first, index, 0))
    shared = np.repeat(np.add.reduceat(branches == 0, starts, dtype=np.int64), lengths)
    return in_branch + np.where(branches > 0, shared, 0)


class ArrayWriter:
    """A writer puts arrays into a folder. Its digest covers their values, in the order in which they were written."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._hash = hashlib.sha256()

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()[:16]

    def add_to_digest(self, values: np.ndarray) -> None:
        self._hash.update(values.data)

    def write(self, name: str, values: np.ndarray) -> None:
        self.add_to_digest(values)
        with store.writing(store.join(self.folder, f"{name}.npy")) as path, open(path, "wb") as file:
            np.save(file, values)

    def write_chunks(self, name: str, descr: Any, shape: tuple[int, ...], chunks: Iterable[bytes]) -> None:
        """Write an array that may not fit in memory. `descr` is its type, as a .npy header has it."""
        with store.writing(store.join(self.folder, f"{name}.npy")) as path, open(path, "wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": shape})
            for chunk in chunks:
                self._hash.update(chunk)
                file.write(chunk)
