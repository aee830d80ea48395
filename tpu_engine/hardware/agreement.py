"""Processes that find different things must still go the same way, or their next collective would never end."""

import json
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

LEAST_BYTES = 4096


def from_all_hosts(value: Any) -> list[Any]:
    """Return each process's value, as it is after passing through JSON. Every process must call this."""
    encoded = np.frombuffer(json.dumps(value).encode(), np.uint8)
    if jax.process_count() == 1:
        return [json.loads(encoded.tobytes())]
    sizes = multihost_utils.process_allgather(np.int32(len(encoded)))
    room = max(LEAST_BYTES, 1 << int(sizes.max()).bit_length())  # Each size is another compiled program.
    texts = multihost_utils.process_allgather(np.pad(encoded, (0, room - len(encoded))))
    return [json.loads(text[:size].tobytes()) for text, size in zip(texts, sizes, strict=True)]


def first_finding(text: str | None) -> str | None:
    """Return the text of the first process that has one. Every process must call this."""
    return next(filter(None, from_all_hosts(text)), None)
