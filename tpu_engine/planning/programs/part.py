"""A program is made of parts, which run one after another."""

from typing import NamedTuple

import jax


class Part(NamedTuple):
    """A part is one compiled function."""

    traced: jax.stages.Traced
    other_bytes: int  # A device holds these bytes too, which are no argument of the function.

    @property
    def lowered(self) -> jax.stages.Lowered:
        return self.traced.lower()
