"""GRPO's record. A row is one group: its prompt once, and then each sampled answer."""

from dataclasses import replace

from tpu_engine.data.encoding import example_types
from tpu_engine.errors import BadInput
from tpu_engine.methods.agent_checks import check_agent
from tpu_engine.methods.grpo.reward_functions import try_rewards
from tpu_engine.methods.method import AGENT_SCORES, SAMPLE_LENGTH, Method, OtherModel, Score
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.agent import AgentKeys
from tpu_engine.recipe.defaults import UsualRate
from tpu_engine.recipe.endpoint import JUDGE


def _objective(recipe: Recipe) -> object:
    from tpu_engine.methods.grpo.objective import GrpoObjective

    return GrpoObjective.of(recipe)


def _scores(recipe: Recipe) -> list[Score]:
    parts = [Score(f"reward_{each.name}") for each in recipe.grpo.named_rewards]
    return [Score("reward"), Score("completion_length"), *parts, *(AGENT_SCORES if recipe.grpo.agent_code else [])]


def _scale_keys(recipe: Recipe, score: str) -> list[str]:
    """The total depends on every reward and its weight, and one reward's own score only on which reward that is."""
    sampling = ["grpo.temperature", "grpo.top_k", "grpo.top_p", *SAMPLE_LENGTH]
    sampling += [f"grpo.{key}" for key in AgentKeys.model_fields]
    if JUDGE in _graders(recipe) and score in ("reward", f"reward_{JUDGE}"):
        sampling.append("evaluate.judge")
    if score == "reward":
        return [*sampling, "grpo.rewards"]
    numbers = [number for number, source in enumerate(recipe.grpo.rewards) if score == f"reward_{source.name}"]
    kinds = ("builtin", "function", "model", "revision", "takes")
    return sampling + [f"grpo.rewards.{number}.{kind}" for number in numbers for kind in kinds]


def _reward_models(recipe: Recipe) -> list[OtherModel]:
    return [
        OtherModel(
            "reward",
            source.model,
            source.revision,
            f"grpo.rewards.{number}.model",
            f"grpo.rewards.{number}.revision",
            is_classifier=True,
            stays_loaded=True,
        )
        for number, source in enumerate(recipe.grpo.rewards)
        if source.model
    ]


def _graders(recipe: Recipe) -> list[str]:
    return list(filter(None, (source.builtin or source.function for source in recipe.grpo.rewards)))


def _check(recipe: Recipe) -> None:
    check_agent(recipe, recipe.grpo, "grpo")
    if not (recipe.grpo.rewards or recipe.grpo.environment):
        raise BadInput("grpo.rewards: name at least one, such as gsm8k, FILE.py:FUNCTION or {model: RUN}")


def _row_width(recipe: Recipe, prompt_length: int) -> int:
    """Count a group's tokens with every answer at its longest. The prompt's last token leads each answer."""
    if recipe.grpo.agent_code:
        prompt_length = recipe.data.prompt_room
    if recipe.grpo.environment:  # Each episode may have a prompt of its own.
        return recipe.grpo.group_size * (prompt_length + recipe.data.completion_length)
    return prompt_length - 1 + recipe.grpo.group_size * (recipe.data.completion_length + 1)


def _keeps_start_model(recipe: Recipe) -> bool:
    """The KL term needs the start model. If only a new adapter trains, that is the frozen base, and needs no copy."""
    model = recipe.model
    is_frozen_base = model.lora is not None and not model.lora.also_train and model.adapter is None
    return recipe.grpo.beta > 0 and not is_frozen_base


def _also_fingerprinted(recipe: Recipe) -> dict[str, object]:
    settings: dict[str, object] = {"sampled": [recipe.data.completion_length, recipe.data.max_length]}
    if recipe.evaluate.judge and JUDGE in _graders(recipe):
        settings[JUDGE] = recipe.evaluate.judge.identity()
    return settings


ON_PROMPTS = Method(
    example_type=example_types.PROMPT,
    section="grpo",
    objective=_objective,
    scores=_scores,
    learning_rate=UsualRate(1e-6),
    scale_keys=_scale_keys,
    other_models=_reward_models,
    graders=_graders,
    agent_keys=lambda recipe: recipe.grpo,
    try_rewards=lambda recipe, loaded, episodes: try_rewards(recipe.grpo, loaded, episodes),
    check=_check,
    row_width=_row_width,
    export_checks_own_loss=False,
    keeps_start_model=_keeps_start_model,
    also_fingerprinted=_also_fingerprinted,
)
IN_ENVIRONMENT = replace(ON_PROMPTS, example_type=example_types.TASK)


def _chosen(recipe: Recipe) -> Method:
    return IN_ENVIRONMENT if recipe.grpo.environment else ON_PROMPTS


METHOD = _chosen
