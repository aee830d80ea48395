"""ORPO's record."""

from tpu_engine.data.encoding import example_types
from tpu_engine.methods.method import PAIR_SCORES, Method, Score
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.defaults import UsualRate


def _objective(recipe: Recipe) -> object:
    from tpu_engine.methods.orpo.objective import OrpoObjective

    return OrpoObjective(recipe.orpo)


SCALE_KEYS = {"loss": ["orpo"], "nll": ["orpo.nll_on_prompt"]}
METHOD = Method(
    example_type=example_types.PAIR,
    section="orpo",
    objective=_objective,
    scores=lambda recipe: [*PAIR_SCORES, Score("nll", lower_is_better=True), Score("odds_loss", lower_is_better=True)],
    scale_keys=lambda recipe, score: SCALE_KEYS.get(score, []),
    stand_in_score="accuracy",
    learning_rate=UsualRate(8e-6),
)
