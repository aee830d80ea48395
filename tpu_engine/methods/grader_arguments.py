"""These checks find whether the prepared rows can give a user's reward or metric the arguments that it needs."""

from collections.abc import Iterable, Sequence

from tpu_engine.data.rows import PromptNote, Rows
from tpu_engine.errors import BadInput
from tpu_engine.generation.graders.functions import ARGUMENTS, REWARD_ARGUMENTS
from tpu_engine.methods.registry import method_of
from tpu_engine.recipe import Recipe


def graders_by_side(recipe: Recipe) -> dict[str, list[str]]:
    """Return the rewards and the metrics that see the rows of each side."""
    rewards = method_of(recipe).graders(recipe)
    return {"train": rewards, "eval": [*rewards, *recipe.evaluate.metrics]}


def check_arguments(recipe: Recipe, name: str, required: list[str], side: str, folder: str) -> None:
    """Refuse a function that cannot do without an argument which is neither a usual one nor a column of some row."""
    usual = ARGUMENTS if name in recipe.evaluate.metrics else ARGUMENTS + REWARD_ARGUMENTS
    check_columns(name, required, usual, Rows(folder).notes(), side)


def check_columns(name: str, required: list[str], usual: Sequence[str], notes: Iterable[PromptNote], side: str) -> None:
    wanted = [argument for argument in required if argument not in usual]
    if not wanted:
        return
    columns: set[str] = set()
    for note in notes:
        columns.update(note["columns"], note.keys() & {"images"})
        if columns.issuperset(wanted):
            return
    missing = next(argument for argument in wanted if argument not in columns)
    raise BadInput(
        f"{name} needs the argument {missing}, and no {side} row has such a column. A function can take "
        f"{', '.join([*usual, *sorted(columns)])[:500]}; rename the argument, or give it a default"
    )
