"""The recipe's `orpo` section."""

from pydantic import NonNegativeFloat

from tpu_engine.recipe.section import Section


class Orpo(Section):
    """[Odds-ratio preference optimisation](alignment.md#orpo)."""

    beta: NonNegativeFloat = 0.1
    """The weight of the odds-ratio term beside the chosen answer's negative log-likelihood."""
    nll_on_prompt: bool = False
    """`true` also trains on the prompt's tokens, as TRL does."""
