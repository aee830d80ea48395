"""A method is an objective plugged into the one loop."""

from tpu_engine.errors import BadInput
from tpu_engine.objectives.base import Objective
from tpu_engine.objectives.sft import Sft
from tpu_engine.recipe import Recipe


def objective_for(recipe: Recipe) -> Objective:
    if recipe.method != "sft":
        raise BadInput(f"method: {recipe.method} cannot be trained yet")
    return Sft()
