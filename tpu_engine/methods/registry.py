"""Finding a recipe's `Method`, and reading its scores and defaults from it. Nothing here loads JAX."""

import importlib
from collections.abc import Callable, Mapping

from tpu_engine.methods.method import Method
from tpu_engine.methods.user_method import user_method
from tpu_engine.models.families import Config, architecture
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.agent import AgentKeys
from tpu_engine.recipe.defaults import Choice, DataSize, choose_training
from tpu_engine.recipe.schema import METHODS
from tpu_engine.recipe.user_code import is_users, short_name

# Among the scores of harness tasks and of a user's functions, these are the ones in which less is better.
LOWER_IS_BETTER = ("loss", "perplexity", "nll", "word_perplexity", "byte_perplexity", "bits_per_byte", "ter")


def built_in(name: str) -> Method | Callable[[Recipe], Method]:
    """Return a built-in method's record or, if its settings choose between several, the function that chooses."""
    return importlib.import_module(f"tpu_engine.methods.{name}.method").METHOD


def method_of(recipe: Recipe) -> Method:
    if is_users(recipe.method):
        return user_method(recipe)
    found = built_in(recipe.method)
    return found if isinstance(found, Method) else found(recipe)


def agent_of(recipe: Recipe) -> AgentKeys | None:
    """Return the section with the recipe's tools and environment, if it has any."""
    keys = method_of(recipe).agent_keys(recipe)
    return keys if keys and keys.agent_code else None


def longest_prompt(recipe: Recipe, prepared: int) -> int:
    """Count the most tokens that the model samples after. An agent's prompt is longer than the prepared one."""
    return recipe.data.prompt_room if agent_of(recipe) else prepared


def suggested_methods() -> dict[str, Method]:
    """Return the methods that `podtune init` chooses from, by name. Those that ask more of a row come first."""
    records = {name: built_in(name) for name in METHODS}
    suggested = [(name, each) for name, each in records.items() if isinstance(each, Method) and each.suggested_because]
    suggested.sort(key=lambda pair: (pair[1].example_type.answers, pair[1].example_type.is_judged), reverse=True)
    return dict(suggested)


def training_choices(recipe: Recipe, config: Config, size: DataSize | None) -> list[Choice]:
    """Choose the `train` keys that the recipe leaves to `auto`, for a model of this config and data of this size."""
    return choose_training(recipe, method_of(recipe).learning_rate, architecture(config).hidden, size)


def main_score(recipe: Recipe) -> str:
    """Name the score by which a run is judged.

    That is the method's first, unless the run trains on what a grader passed and that grader is among its metrics.
    """
    graded = [metric for metric in recipe.evaluate.metrics if metric in recipe.filters()]
    return short_name(graded[0]) if graded else method_of(recipe).scores(recipe)[0].name


def training_figure(recipe: Recipe, row: Mapping[str, object]) -> str:
    """Name the figure by which training is followed: the main score if a step's row has it, and otherwise the loss."""
    name = main_score(recipe)
    return name if name in row else "loss"


def score_sign(recipe: Recipe, name: str) -> int:
    """Return 1 if more of a score is better, and otherwise -1. A score may be named SET/SCORE or TASK/METRIC."""
    own = dict(method_of(recipe).scores(recipe))
    prefix, _, rest = name.partition("/")
    lower_is_better = own.get(
        rest if prefix in recipe.data.set_names else name, name.rpartition("/")[2] in LOWER_IS_BETTER
    )
    return -1 if lower_is_better else 1
