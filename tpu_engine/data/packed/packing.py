"""Decide which examples share a packed row."""

import bisect
from collections import defaultdict

import numpy as np

# So many examples are packed at a time. That bounds memory, and costs at most a few part-filled rows in each window.
WINDOW = 2**15


def pack(lengths: np.ndarray, capacity: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Pack examples of these lengths into rows. Return their indices row after row, and how many each row has."""
    order = np.random.RandomState(seed).permutation(len(lengths))  # numpy keeps only this generator stable.
    sizes = []
    for start in range(0, len(order), WINDOW):
        window = order[start : start + WINDOW]
        rows = _best_fit_decreasing(lengths[window], capacity)
        window[:] = window[np.argsort(rows, kind="stable")]
        sizes.append(np.bincount(rows))
    return order, np.concatenate(sizes)


def _best_fit_decreasing(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Return the row of each example. Longest first, each goes to the fullest row that has room for it."""
    row_of = np.empty(len(lengths), np.int64)
    rows_with: dict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []  # These are the keys of `rows_with` that have a row, in order.
    opened = 0
    longest_first = np.argsort(-lengths, kind="stable")
    for example, length in zip(longest_first.tolist(), lengths[longest_first].tolist(), strict=True):
        at = bisect.bisect_left(rooms, length)
        if at == len(rooms):
            row = opened
            room = capacity
            opened += 1
        else:
            room = rooms[at]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rooms[at]
        row_of[example] = row
        if not rows_with[room - length]:
            bisect.insort(rooms, room - length)
        rows_with[room - length].append(row)
    return row_of
