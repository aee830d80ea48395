"""These records describe weights, and what the sampler keeps between tokens, without making the arrays."""

import math
from typing import NamedTuple

LIMITS = {"input_min": -math.inf, "input_max": math.inf, "output_min": -math.inf, "output_max": math.inf}
"""A linear layer may have these four scalars, at which it clamps. These values leave it as it is."""


class Spec(NamedTuple):
    """A spec holds a weight's shape, and for each dimension its logical axis in `sharding.AXES`."""

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]

    def stacked(self, count: int, axis: str | None = None) -> "Spec":
        """Describe `count` such weights, stacked along a new first axis."""
        return Spec((count, *self.shape), (axis, *self.axes))


class StateSpec(NamedTuple):
    """This describes an array of a layer's state while sampling.

    Its first dimension has the axis `rows`, and it starts as zeros.
    """

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    dtype: str


class CacheSize(NamedTuple):
    """A cache must have room for this much."""

    rows: int
    slots: int  # A row has at most this many tokens.
    dtype: str  # The model computes in this type.
    int8: bool = False  # If true, state that grows with the length is rounded to int8.


def recurrent_specs(size: CacheSize, matrices: tuple[int, int, int], taps: int, channels: int) -> dict[str, StateSpec]:
    """Describe a recurrent layer's state: a matrix for each head, and the last inputs of its convolution."""
    return {
        "state": StateSpec((size.rows, *matrices), ("rows", "heads", None, None), "float32"),
        "recent": StateSpec((size.rows, taps - 1, channels), ("rows", None, "heads"), size.dtype),
    }
