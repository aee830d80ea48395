"""These functions name the scores that a recipe measures, before any is measured. Nothing here loads JAX."""

from collections.abc import Iterable

from tpu_engine.methods.registry import method_of
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.user_code import short_name

WIN_RATE = "win_rate"
EVEN = 0.5  # This is the win rate of a model against itself.
WIN_RATES = {"base": WIN_RATE, "champion": "win_rate_vs_champion"}
"""The tuned model's win rate against each other model has this name."""


def pass_sizes(samples: int | None) -> list[int]:
    """List each k that gets a pass@k: the powers of two, and the number of samples."""
    return sorted({samples, *(2**power for power in range(samples.bit_length()))}) if samples else []


def answer_scores(recipe: Recipe) -> list[str]:
    """Name the scores of the answers to held-out prompts, but for the judge's."""
    settings = recipe.evaluate
    return [*map(short_name, settings.metrics), *(f"pass@{k}" for k in pass_sizes(settings.samples))]


def known_scores(recipe: Recipe, sets: Iterable[str], in_training: bool = False) -> list[str]:
    """Name the scores of the held-out rows, as a whole and in each of these sets."""
    names = [score.name for score in method_of(recipe).scores(recipe)] + answer_scores(recipe)
    if recipe.evaluate.is_judged and not in_training:
        names.append(WIN_RATE)
    return names + [f"{name}/{score}" for name in sets for score in names]


def without_set(recipe: Recipe, name: str) -> str:
    """Return `loss` for `NAME/loss`, if NAME is one of the recipe's sets."""
    prefix, slash, score = name.partition("/")
    return score if slash and prefix in recipe.data.set_names else name


def is_of_a_task(recipe: Recipe, name: str) -> bool:
    """Tell whether a score may be a harness task's. Only the harness knows the names of those."""
    return bool(recipe.evaluate.tasks) and "/" in name and without_set(recipe, name) == name


def is_win_rate(recipe: Recipe, name: str) -> bool:
    return recipe.evaluate.is_judged and without_set(recipe, name) == WIN_RATE
