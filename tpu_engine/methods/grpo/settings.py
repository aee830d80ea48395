"""The recipe's `grpo` section."""

import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from tpu_engine.recipe.agent import AgentKeys
from tpu_engine.recipe.section import Section, Source
from tpu_engine.recipe.user_code import Function, short_name

MOST_CANDIDATES = 128


class RewardSource(Section):
    """One reward: give one of `builtin`, `function` and `model`. A bare string is a built-in's name or a function."""

    builtin: Literal["gsm8k", "math", "xml_format", "xml_tags", "exact_match", "judge"] | None = None
    """[alignment.md](alignment.md#grpo) says what each one gives."""
    function: Function | None = None
    """Your own, as `FILE.py:FUNCTION`."""
    model: Source | None = None
    """A reward model: a run, a folder or a Hub id. It stays on the devices, and uses its own tokenizer."""
    revision: str | None = None
    """The reward model's Hub branch, tag or commit."""
    weight: float = 1.0
    """Its weight in the sum of the rewards."""
    takes: Literal["text", "messages"] = "text"
    """What a function gets as `prompts` and `completions`. `messages` is what TRL passes for chat prompts."""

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
        if self.takes == "messages" and not self.function:
            raise ValueError("only a function of your own takes messages")
        return self

    @property
    def name(self) -> str:
        return self.builtin or re.sub(".*:", "", self.function or "model")


class NamedReward(NamedTuple):
    name: str
    weight: float
    source: RewardSource | None  # The environment's own reward has none.


class Grpo(AgentKeys):
    """[Group relative policy optimisation](alignment.md#grpo)."""

    rewards: list[RewardSource] = []
    """A list of at least one, summed by `weight`. An environment's `get_reward` counts as one, of weight 1."""
    reward_timeout: PositiveFloat = 600.0
    """Seconds after which a call of a reward is given up, and [tried again](alignment.md#when-a-reward-fails)."""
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
    resample: NonNegativeInt = 0
    """Up to so many more rounds of sampling in a step, to [replace groups](alignment.md#groups-that-teach-nothing)
    whose rewards are all equal."""
    mismatch_limit: Annotated[float, Field(gt=1)] | None = 2.0
    """A token is left out of the loss if the sampler's and the trainer's probabilities differ by more than this
    factor. `null` keeps all."""
    mismatch_masks: Literal["token", "episode"] = "token"
    """`episode` leaves out all of an episode that has such a token."""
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

    @property
    def named_rewards(self) -> list[NamedReward]:
        """List the rewards. One whose name is taken gets its number added."""
        found = [NamedReward(source.name, source.weight, source) for source in self.rewards]
        if self.environment:
            found.append(NamedReward(short_name(self.environment), 1.0, None))
        names = [each.name for each in found]
        return [
            each._replace(name=f"{each.name}_{place + 1}") if each.name in names[:place] else each
            for place, each in enumerate(found)
        ]

    @property
    def candidates(self) -> int:
        """Count the tokens that are noted at each place as those that top-k and top-p left."""
        is_filtered = self.top_k or self.top_p < 1
        return min(self.top_k or MOST_CANDIDATES, MOST_CANDIDATES) if is_filtered else 0
