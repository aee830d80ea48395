"""A method is an objective plugged into the one loop."""

from tpu_engine.methods.dpo import Dpo
from tpu_engine.methods.grpo.policy_loss import Grpo
from tpu_engine.methods.objective import Objective
from tpu_engine.methods.orpo import Orpo
from tpu_engine.methods.reward import Reward
from tpu_engine.methods.sft import Sft
from tpu_engine.recipe import Recipe


def objective_for(recipe: Recipe) -> Objective:
    return {
        "sft": Sft(),
        "dpo": Dpo(recipe.dpo),
        "orpo": Orpo(recipe.orpo),
        "reward": Reward(recipe.reward),
        "grpo": Grpo.of(recipe),
    }[recipe.method]
