"""The recipe's `reward` section."""

from pydantic import NonNegativeFloat

from tpu_engine.recipe.section import Section


class Reward(Section):
    """Training a [reward model](alignment.md#reward-models)."""

    margin: NonNegativeFloat = 0.0
    """The lead that the chosen answer should have. A `margin` column adds to it."""
    center: NonNegativeFloat = 0.0
    """The weight of (chosen + rejected)², which keeps rewards near zero."""
