"""Processes that find different things must still go the same way, or their next collective would never end."""

import jax
import numpy as np
from jax.experimental import multihost_utils


def first_finding(text: str | None) -> str | None:
    """Return the text of the first process that has one. Every process must call this."""
    if jax.process_count() == 1:
        return text
    encoded = np.frombuffer((text or "").encode(), np.uint8)
    sizes = multihost_utils.process_allgather(np.int32(len(encoded)))
    if not sizes.any():
        return None
    texts = multihost_utils.process_allgather(np.pad(encoded, (0, sizes.max() - len(encoded))))
    first = np.flatnonzero(sizes)[0]
    return texts[first, : sizes[first]].tobytes().decode()
