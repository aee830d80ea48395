"""The methods that sample episodes share these checks of a recipe."""

from tpu_engine.errors import BadInput
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.agent import AgentKeys


def check_agent(recipe: Recipe, keys: AgentKeys, section: str) -> None:
    if keys.has_idle_limits:
        raise BadInput(f"{section}: max_turns and tool_timeout need {section}.tools or {section}.environment")
    if keys.agent_code and not recipe.data.chat:
        raise BadInput("data.chat: an agent's episodes are conversations, so it cannot be false")
    if keys.agent_code and recipe.evaluate.is_judged:
        raise BadInput("evaluate.judge would compare answers that were made without the tools; set compare: false")
    if keys.agent_code and recipe.evaluate.metrics:
        raise BadInput(
            "evaluate.metrics asks the model without its tools. Held-out episodes are scored by GRPO's rewards: "
            "list the function there with `weight: 0`"
        )
