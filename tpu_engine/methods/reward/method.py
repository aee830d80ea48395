"""The record of reward modelling."""

from tpu_engine.data.encoding import example_types
from tpu_engine.methods.method import PAIR_SCORES, Method
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.defaults import UsualRate


def _objective(recipe: Recipe) -> object:
    from tpu_engine.methods.reward.objective import RewardObjective

    return RewardObjective(recipe.reward)


METHOD = Method(
    example_type=example_types.SCORED_PAIR,
    section="reward",
    objective=_objective,
    scores=lambda recipe: PAIR_SCORES,
    learning_rate=UsualRate(1e-5),
    scale_keys=lambda recipe, score: [] if score == "accuracy" else ["reward"],
    stand_in_score="accuracy",
    trains_classifier=True,
)
