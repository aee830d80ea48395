"""Arrays described without making them: weights, and what the sampler keeps between tokens."""

from typing import NamedTuple


class Spec(NamedTuple):
    """A weight's shape, and for each dimension its logical axis in `sharding.AXES`."""

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]

    def stacked(self, count: int) -> "Spec":
        """`count` of these, along a new first axis."""
        return Spec((count, *self.shape), (None, *self.axes))


class StateSpec(NamedTuple):
    """An array of a layer's state while sampling. Its first dimension is the rows, and it starts as zeros."""

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    dtype: str


class CacheSize(NamedTuple):
    """What a cache must have room for."""

    rows: int
    slots: int  # The most tokens in a row.
    dtype: str  # The type that the model computes in.
    int8: bool = False  # Whether state that grows with the length is rounded to int8.
