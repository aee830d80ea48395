"""The records of distillation, on the data's answers and on the student's own."""

from dataclasses import replace

from tpu_engine.data.encoding import example_types
from tpu_engine.errors import BadInput
from tpu_engine.methods.method import SAMPLE_LENGTH, Method, OtherModel, Score
from tpu_engine.recipe import Recipe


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
    teacher = [f"distill.{key}" for key in ("teacher", "teacher_revision", "quantize", "on_policy")]
    return sampling + (["distill"] if score == "loss" else teacher)


OFF_POLICY = Method(
    example_type=example_types.SINGLE,
    section="distill",
    objective=_objective,
    scores=lambda recipe: [Score("loss", lower_is_better=True), Score("agreement")],
    scale_keys=_scale_keys,
    stand_in_score="agreement",
    other_models=_teacher,
    export_checks_own_loss=False,
)
ON_POLICY = replace(
    OFF_POLICY,
    example_type=example_types.PROMPT,
    row_width=lambda recipe, prompt_length: prompt_length + recipe.data.completion_length,
    also_fingerprinted=lambda recipe: {"sampled": recipe.data.completion_length},
)


def _chosen(recipe: Recipe) -> Method:
    return ON_POLICY if recipe.distill.on_policy else OFF_POLICY


METHOD = _chosen
