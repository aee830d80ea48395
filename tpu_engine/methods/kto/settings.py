"""The recipe's `kto` section."""

from typing import Annotated

from pydantic import PositiveFloat

from tpu_engine.recipe.section import Auto, Section


class Kto(Section):
    """[Kahneman-Tversky optimisation](alignment.md#kto), on answers that are each marked good or bad."""

    beta: PositiveFloat = 0.1
    """How closely the model is held to the start model."""
    desirable_weight: Annotated[PositiveFloat | None, Auto] = None
    """The weight of a good answer's loss. `auto` is 1, unless both weights are `auto` and the labels are
    [unbalanced](alignment.md#kto)."""
    undesirable_weight: Annotated[PositiveFloat | None, Auto] = None
    """The weight of a bad answer's loss, with the same `auto`."""

    @property
    def weights(self) -> tuple[float, float]:
        """The weights of a good and of a bad answer. One that is still open acts as 1."""
        return self.desirable_weight or 1.0, self.undesirable_weight or 1.0
