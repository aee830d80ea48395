"""DPO's record, with its reference model."""

from tpu_engine.data.encoding import example_types
from tpu_engine.methods.method import PAIR_SCORES, START_MODEL, Method, OtherModel
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.defaults import UsualRate


def _objective(recipe: Recipe) -> object:
    from tpu_engine.methods.dpo.objective import DpoObjective

    return DpoObjective(recipe.dpo)


def _reference(recipe: Recipe) -> list[OtherModel]:
    dpo = recipe.dpo
    if dpo.reference is None:
        return []
    return [OtherModel("reference", dpo.reference, dpo.reference_revision, "dpo.reference", "dpo.reference_revision")]


def _scale_keys(recipe: Recipe, score: str) -> list[str]:
    reference = ["dpo.reference", "dpo.reference_revision"] if recipe.dpo.reference else START_MODEL
    own = {"accuracy": [], "loss": ["dpo.beta", "dpo.loss", "dpo.label_smoothing"]}
    return reference + own.get(score, ["dpo.beta"])


METHOD = Method(
    example_type=example_types.PAIR,
    section="dpo",
    objective=_objective,
    scores=lambda recipe: PAIR_SCORES,
    learning_rate=UsualRate(1e-6),
    scale_keys=_scale_keys,
    stand_in_score="accuracy",
    other_models=_reference,
    suggested_because="The rows have a chosen and a rejected answer.",
)
