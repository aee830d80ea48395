"""The recipe's `grpo` section."""

import re
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from tpu_engine.recipe.section import Section, Source
from tpu_engine.recipe.user_code import Function


class RewardSource(Section):
    """One reward: give one of `builtin`, `function` and `model`. A bare string is a built-in's name or a function."""

    builtin: Literal["gsm8k", "math", "xml_format", "xml_tags", "exact_match"] | None = None
    """[alignment.md](alignment.md#grpo) says what each one gives."""
    function: Function | None = None
    """Your own, as `FILE.py:FUNCTION`."""
    model: Source | None = None
    """A reward model: a run, a folder or a Hub id. It stays on the devices, and uses its own tokenizer."""
    revision: str | None = None
    """The reward model's Hub branch, tag or commit."""
    weight: float = 1.0
    """Its weight in the sum of the rewards."""

    @model_validator(mode="before")
    @classmethod
    def _bare(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return {"function": value} if ".py" in value else {"builtin": value}

    @model_validator(mode="after")
    def _one_kind(self) -> "RewardSource":
        if [self.builtin, self.function, self.model].count(None) != 2 or (self.revision and not self.model):
            raise ValueError("give one of builtin, function and model; only a model has a revision")
        return self

    @property
    def name(self) -> str:
        return self.builtin or re.sub(".*:", "", self.function or "model")


class Grpo(Section):
    """[Group relative policy optimisation](alignment.md#grpo)."""

    rewards: list[RewardSource] = []
    """A list of at least one, summed by `weight`."""
    group_size: int = Field(default=4, ge=2, le=256)
    """Answers sampled for each prompt."""
    loss: Literal["grpo", "dr_grpo", "dapo"] = "dapo"
    """Divide by the step's tokens (`dapo`), by each answer's own (`grpo`), or by `max_completion_length`
    (`dr_grpo`)."""
    beta: NonNegativeFloat = 0.0
    """The weight of the KL term to the start model. Without LoRA it keeps a copy of that model on the devices."""
    ratio: Literal["token", "sequence"] = "token"
    """What is clipped: each token's ratio to the sampler's probability, or their geometric mean over the answer
    ([GSPO](alignment.md#gspo-and-rloo))."""
    baseline: Literal["group", "leave_one_out"] = "group"
    """What a reward is compared with: the mean of its group, or of the group's other answers
    ([RLOO](alignment.md#gspo-and-rloo))."""
    mask_truncated: bool = False
    """Leaves the answers that were cut at `data.max_completion_length` out of the loss. Their rewards still count in
    the baseline."""
    epsilon: float = Field(default=0.2, gt=0, le=1)
    """The clipping range of the ratio to the sampler's probability."""
    epsilon_high: PositiveFloat | None = None
    """The upper side of that range; absent, `epsilon`."""
    iterations: PositiveInt = 1
    """Updates on each step's answers. With 1, the ratio is 1 but for rounding."""
    scale_rewards: bool = True
    """Divide advantages by the group's standard deviation."""
    temperature: PositiveFloat = 1.0
    """The sampler's temperature. The loss uses it too."""
    top_k: PositiveInt | None = None
    """Sample among so many of the likeliest tokens."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample among the likeliest tokens that together have this probability."""
    int8_cache: bool = False
    """Holds keys and values in 8 bits, with a scale for each vector."""
