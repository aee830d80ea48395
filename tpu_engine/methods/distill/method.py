"""The records of distillation, on the data's answers and on the student's own."""

from dataclasses import replace

from tpu_engine.data.encoding import example_types
from tpu_engine.errors import BadInput
from tpu_engine.methods.agent_checks import check_agent
from tpu_engine.methods.method import AGENT_SCORES, SAMPLE_LENGTH, Method, OtherModel, Score
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.agent import AgentKeys


def _objective(recipe: Recipe) -> object:
    from tpu_engine.methods.distill.objective import DistillObjective

    return DistillObjective(recipe.distill.beta, recipe.distill.temperature, recipe.distill.on_policy)


def _teacher(recipe: Recipe) -> list[OtherModel]:
    settings = recipe.distill
    if settings.teacher is None:
        raise BadInput("distill.teacher: name the model to learn from: a Hub id, a folder or a run")
    teacher = OtherModel(
        "teacher",
        settings.teacher,
        settings.teacher_revision,
        "distill.teacher",
        "distill.teacher_revision",
        stays_loaded=True,
        quantize=settings.quantize,
    )
    return [teacher]


def _scale_keys(recipe: Recipe, score: str) -> list[str]:
    sampling = ["distill.temperature", *SAMPLE_LENGTH] if recipe.distill.on_policy else []
    teacher = [
        f"distill.{key}" for key in ("teacher", "teacher_revision", "quantize", "on_policy", *AgentKeys.model_fields)
    ]
    return sampling + (["distill"] if score == "loss" else teacher)


def _scores(recipe: Recipe) -> list[Score]:
    own = [Score("loss", lower_is_better=True), Score("agreement")]
    return own + AGENT_SCORES if recipe.distill.agent_code else own


def _check(recipe: Recipe) -> None:
    check_agent(recipe, recipe.distill, "distill")
    if recipe.distill.agent_code and not recipe.distill.on_policy:
        raise BadInput("distill: tools and an environment need `on_policy: true`")


def _row_width(recipe: Recipe, prompt_length: int) -> int:
    return (recipe.data.prompt_room if recipe.distill.agent_code else prompt_length) + recipe.data.completion_length


OFF_POLICY = Method(
    example_type=example_types.SINGLE,
    section="distill",
    objective=_objective,
    scores=_scores,
    check=_check,
    scale_keys=_scale_keys,
    stand_in_score="agreement",
    other_models=_teacher,
    export_checks_own_loss=False,
)
ON_POLICY = replace(
    OFF_POLICY,
    example_type=example_types.PROMPT,
    agent_keys=lambda recipe: recipe.distill,
    row_width=_row_width,
    also_fingerprinted=lambda recipe: {"sampled": recipe.data.completion_length},
)


def _chosen(recipe: Recipe) -> Method:
    if recipe.distill.on_policy and recipe.distill.environment:
        return replace(ON_POLICY, example_type=example_types.TASK)
    return ON_POLICY if recipe.distill.on_policy else OFF_POLICY


METHOD = _chosen
