"""A recipe's rewards are named, weighted and loaded here. Nothing here loads JAX."""

from typing import Any

from tpu_engine.errors import BadInput
from tpu_engine.generation.episodes.trajectory import Trajectory
from tpu_engine.generation.graders.functions import Grader
from tpu_engine.generation.graders.rewards import EnvironmentReward, GraderReward, RewardFunction, StepFacts
from tpu_engine.methods.grpo.settings import Grpo


def reward_functions(settings: Grpo, loaded: dict[str, Any]) -> dict[str, RewardFunction]:
    """Return each reward that is no model, by its name. `loaded` has what each grader stands for."""
    found: dict[str, RewardFunction] = {}
    for name, _, source in settings.named_rewards:
        if source is None:
            found[name] = EnvironmentReward(str(settings.environment), settings.reward_timeout)
        elif named := source.builtin or source.function:
            grader = Grader(named, loaded[named])
            found[name] = GraderReward(grader, source.takes == "messages", settings.reward_timeout)
    return found


def try_rewards(settings: Grpo, loaded: dict[str, Any], episodes: list[Trajectory]) -> None:
    if not (settings.rewards or hasattr(episodes[0].session.environment, "get_reward")):
        raise BadInput(f"{settings.environment} has no get_reward, and grpo.rewards is empty")
    for reward in reward_functions(settings, loaded).values():
        reward.begin(episodes, StepFacts(steps=1)).result()
