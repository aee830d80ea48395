"""A row's keys tell whether it was trained on, by this run or by an earlier one that used another method.

An array of keys has three hashes for each row: of its prompt, of the prompt with its first answer, and of all of it.
Methods read more or less of a row, so two rows count as the same if one is the other or is its beginning.
"""

import hashlib
import io
import zipfile
from collections.abc import Iterable

import numpy as np

from tpu_engine.storage import store

WHOLE = 2  # This column has the hash of all of a row.
NO_KEYS = np.zeros((0, 3), np.uint64)
TRAINED_FILE = "trained_rows.npz"
"""In prepared data and in a run, this file has the keys of the training rows, and those of the model's earlier runs."""
SCORED_FILE = "scored_rows.npz"
"""In prepared data, this file has the keys of the evaluation rows."""


def is_among(keys: np.ndarray, trained: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that equal one of the `trained` rows, begin with one, or are the beginning of one."""
    return np.isin(keys[:, WHOLE], trained) | np.isin(keys, trained[:, WHOLE]).any(axis=1)


def merged(*arrays: np.ndarray) -> np.ndarray:
    """Merge arrays of keys, with each row once, in an order that depends on the rows alone."""
    keys = np.concatenate([NO_KEYS, *arrays])
    _, first = np.unique(keys[:, WHOLE], return_index=True)
    return keys[first]


def keys_of_tokens(examples: Iterable[np.ndarray]) -> np.ndarray:
    """Make keys of the examples' tokens, for comparing with a run that has kept its tokens and no keys."""
    return np.array([_token_hashes(tokens) for tokens in examples], np.uint64).reshape(-1, 3)


def write_keys(uri: str, keys: np.ndarray) -> None:
    with store.writing(uri) as path, open(path, "wb") as file:
        np.savez(file, keys=keys)


def read_keys(uri: str) -> np.ndarray | None:
    """Return the keys in a file, or None if it is missing or damaged."""
    try:
        with zipfile.ZipFile(io.BytesIO(store.read_bytes(uri))) as archive:
            return np.load(io.BytesIO(archive.read("keys.npy")))
    except (FileNotFoundError, zipfile.BadZipFile, KeyError):
        return None


def _token_hashes(tokens: np.ndarray) -> list[int]:
    first = tokens[tokens["branches"] < 2]
    labels = np.flatnonzero(first["supervised"])
    if not len(labels):
        return [_hash(first)] * 3
    answer_start = labels[np.diff(labels, prepend=-2) > 1][-1]
    answered = _hash(first[: labels[-1] + 1])
    is_pair = len(first) < len(tokens)
    return [_hash(first[:answer_start]), answered, _hash(tokens) if is_pair else answered]


def _hash(tokens: np.ndarray) -> int:
    return int.from_bytes(hashlib.blake2b(tokens["ids"].tobytes(), digest_size=8).digest())
