"""Each name in a recipe's rewards and filters stands for a function, which is found here."""

from collections.abc import Callable
from typing import Any

from tpu_engine.generation.graders.functions import BUILT_IN
from tpu_engine.generation.graders.judge import JudgeClient
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.endpoint import JUDGE
from tpu_engine.recipe.user_code import is_users
from tpu_engine.storage.user_modules import load_all_named


def load_graders(names: list[str], recipe: Recipe) -> dict[str, Callable[..., Any]]:
    """Return what each name stands for, in the order of the names. Each of the user's files runs once."""
    found = BUILT_IN | load_all_named(filter(is_users, names), recipe.code)
    if JUDGE in names:
        assert recipe.evaluate.judge
        found[JUDGE] = JudgeClient(recipe.evaluate.judge, recipe.store).grade
    return {name: found[name] for name in names}
