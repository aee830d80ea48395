"""The recipe's `dpo` section."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from tpu_engine.recipe.section import Section, Source


class Dpo(Section):
    """[Direct preference optimisation](alignment.md#dpo)."""

    beta: PositiveFloat = 0.1
    """How closely the model is held to the reference."""
    loss: Literal[
        "sigmoid",
        "hinge",
        "ipo",
        "robust",
        "exo_pair",
        "nca_pair",
        "bco_pair",
        "sppo_hard",
        "apo_zero",
        "apo_down",
        "discopop",
    ] = "sigmoid"
    """As TRL defines them."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=0.5)
    """For `robust`, `exo_pair` (where 0 means 0.001) and `sigmoid` (conservative DPO, which TRL does not have)."""
    reference: Source | None = None
    """Any model with the same vocabulary, of any size that fits the mesh alone. Absent, the start model."""
    reference_revision: str | None = None
    """The reference's Hub branch, tag or commit."""
    reference_sync_every: PositiveInt | None = None
    """The reference becomes a copy of the policy every so many steps. The copy takes memory and is checkpointed.
    Evaluation still uses the start model."""

    @model_validator(mode="after")
    def _consistent(self) -> "Dpo":
        if self.label_smoothing and self.loss not in ("sigmoid", "robust", "exo_pair"):
            raise ValueError(f"label_smoothing applies to sigmoid, robust and exo_pair, not to {self.loss}")
        if self.reference and self.reference_sync_every:
            raise ValueError("a reference either is another model or follows the policy; remove one of the two keys")
        if self.reference_revision and not self.reference:
            raise ValueError("reference_revision needs a reference")
        return self
