"""The recipe's sections for the alignment methods. docs/alignment.md says what each key does."""

import re
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    model_validator,
)

from tpu_engine.recipe.section import Section, Source, anchored


def _function(name: str, info: ValidationInfo) -> str:
    path, _, function = name.rpartition(":")
    if not (path.endswith(".py") and function.isidentifier()):
        raise ValueError("write FILE.py:FUNCTION")
    return f"{anchored(path, info)}:{function}"


Function = Annotated[str, AfterValidator(_function)]
"""A function of the user's, as `rewards.py:brevity`."""


class Dpo(Section):
    beta: PositiveFloat = 0.1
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
    label_smoothing: float = Field(default=0.0, ge=0, lt=0.5)
    reference: Source | None = None
    reference_revision: str | None = None
    reference_sync_every: PositiveInt | None = None

    @model_validator(mode="after")
    def _consistent(self) -> "Dpo":
        if self.label_smoothing and self.loss not in ("sigmoid", "robust", "exo_pair"):
            raise ValueError(f"label_smoothing applies to sigmoid, robust and exo_pair, not to {self.loss}")
        if self.reference and self.reference_sync_every:
            raise ValueError("a reference either is another model or follows the policy; remove one of the two keys")
        if self.reference_revision and not self.reference:
            raise ValueError("reference_revision needs a reference")
        return self


class Orpo(Section):
    beta: NonNegativeFloat = 0.1
    nll_on_prompt: bool = False


class Reward(Section):
    margin: NonNegativeFloat = 0.0
    center: NonNegativeFloat = 0.0


class RewardSource(Section):
    """One of `builtin`, `function` and `model`. A bare string is a built-in's name or a function."""

    builtin: Literal["gsm8k", "xml_format", "xml_tags", "exact_match"] | None = None
    function: Function | None = None
    model: Source | None = None
    revision: str | None = None
    weight: float = 1.0

    @model_validator(mode="before")
    @classmethod
    def _bare(cls, value: Any) -> Any:
        return {"function" if ".py" in value else "builtin": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_kind(self) -> "RewardSource":
        if [self.builtin, self.function, self.model].count(None) != 2 or (self.revision and not self.model):
            raise ValueError("give one of builtin, function and model; only a model has a revision")
        return self

    @property
    def name(self) -> str:
        return self.builtin or re.sub(".*:", "", self.function or "model")


class Grpo(Section):
    rewards: list[RewardSource] = []
    group_size: int = Field(default=4, ge=2, le=256)
    loss: Literal["grpo", "dr_grpo", "dapo"] = "dapo"
    beta: NonNegativeFloat = 0.0
    epsilon: float = Field(default=0.2, gt=0, le=1)
    epsilon_high: PositiveFloat | None = None
    iterations: PositiveInt = 1
    scale_rewards: bool = True
    temperature: PositiveFloat = 1.0
    top_k: PositiveInt | None = None
    top_p: float = Field(default=1.0, gt=0, le=1)
    int8_cache: bool = False
