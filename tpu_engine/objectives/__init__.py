"""A method is an objective plugged into the one loop."""

from tpu_engine.objectives.base import Objective
from tpu_engine.objectives.dpo import Dpo
from tpu_engine.objectives.grpo import Grpo
from tpu_engine.objectives.orpo import Orpo
from tpu_engine.objectives.reward import Reward
from tpu_engine.objectives.sft import Sft
from tpu_engine.recipe import Recipe


def objective_for(recipe: Recipe) -> Objective:
    return {
        "sft": Sft(),
        "dpo": Dpo(recipe.dpo),
        "orpo": Orpo(recipe.orpo),
        "reward": Reward(recipe.reward),
        "grpo": Grpo.of(recipe),
    }[recipe.method]
