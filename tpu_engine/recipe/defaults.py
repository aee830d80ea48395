"""The training settings that a recipe leaves to `auto` are chosen here, for `run`, `plan` and `init` alike.

They go by the method, the model and the data. They never go by the mesh, so every target trains the same weights.
"""

import json
import math
from typing import Any, NamedTuple

from tpu_engine.recipe.schema import Recipe, Train
from tpu_engine.recipe.scoring import SHORTEST_ANSWER_LIMIT
from tpu_engine.recipe.section import Auto
from tpu_engine.recipe.user_code import is_users, short_name

ENOUGH_STEPS = 100
"""A run with fewer updates than this gets narrower rows, and then more epochs."""
MOST_EPOCHS = 2  # A third overfits small data at these rates.
USUAL_ROWS = 8  # A step has so many rows, where they are not full.
FEWEST_EXAMPLES = 4  # A step has at least so many.
MOST_ROWS = 128
ROWS_WITHOUT_DATA = 16

USUAL_HIDDEN = 4096
"""This is the width of the 8B models, for which the methods' rates are known."""
MOST_FOR_SHORT_RUN = 2.0
LORA_FACTOR = 10
WARMUP_SHARE = 0.1
MOST_WARMUP_STEPS = 100
ANSWER_ROOM = 3  # An answer may be so many times as long as the right answers' mean.


class Choice(NamedTuple):
    """A choice is the value that a dotted key was given, with the reason."""

    key: str
    value: Any
    reason: str

    @property
    def shown(self) -> str:
        """This is the value as a recipe spells it."""
        return json.dumps(self.value)

    @property
    def can_be_auto(self) -> bool:
        """Say whether a recipe can spell out that it leaves this key open, as `auto`."""
        section, key = self.key.split(".")
        return Auto in type(Recipe.model_fields[section].default).model_fields[key].metadata


class UsualRate(NamedTuple):
    """A usual rate is the peak rate for training every weight of an 8B model."""

    rate: float
    most_factor: float = 3.0
    """A narrow model and a short run multiply the rate by at most this."""


FROM_SCRATCH = UsualRate(3e-4)


class DataSize(NamedTuple):
    """An epoch of the prepared training data holds so many examples and rows."""

    examples: int
    rows: int


def is_packed(recipe: Recipe) -> bool:
    """Say whether examples share rows.

    Packing regroups them, so under `auto` it gives way to a wish for their order.
    """
    return recipe.train.shuffle if recipe.data.packing is None else recipe.data.packing is not False


def rows_to_fill(recipe: Recipe) -> int | None:
    """Count the rows that an epoch should have at least, or return None if the width of packed rows is fixed."""
    train = recipe.train
    has_fixed_updates = train.steps is not None and train.batch_size is not None
    if recipe.data.packing is not None or has_fixed_updates or not is_packed(recipe):
        return None
    return ENOUGH_STEPS * (train.batch_size or USUAL_ROWS)


def packed_width(recipe: Recipe, tokens: int, longest: int, full: int) -> int:
    """Return the room in a packed training row, for data of so many tokens. A full row has room for `full`."""
    wanted_rows = rows_to_fill(recipe)
    if wanted_rows:
        width = _power_of_two(tokens / wanted_rows)
    elif isinstance(recipe.data.packing, bool) or recipe.data.packing is None:
        width = full
    else:
        width = recipe.data.packing
    return min(max(width, longest), full)


def choose_packing(recipe: Recipe, narrowed_to: int | None) -> list[Choice]:
    """Choose the setting that stands for what `packed_width` did, if the recipe left that to `auto`."""
    if recipe.data.packing is not None:
        return []
    if not is_packed(recipe):
        return [Choice("data.packing", False, "Packing would undo the order that train.shuffle keeps.")]
    if narrowed_to:
        return [Choice("data.packing", narrowed_to, "Full rows would leave an epoch too few steps.")]
    return [Choice("data.packing", True, "Examples are packed into full rows.")]


def choose_chat_options(recipe: Recipe, thinking_switch: str | None) -> list[Choice]:
    """Turn on the template's option for reasoning, if every conversation in the data needed it."""
    if thinking_switch is None:
        return []
    options = recipe.data.chat_options | {thinking_switch: True}
    return [Choice("data.chat_options", options, "Every conversation has reasoning.")]


def batch_size(train: Train, size: DataSize | None) -> int:
    """Count the rows of a step. Under `auto`, a step has about a third of the square root of the data's examples."""
    if train.batch_size:
        return train.batch_size
    if size is None:
        return ROWS_WITHOUT_DATA
    examples = max(math.sqrt(size.examples) / 3, FEWEST_EXAMPLES)
    return min(_power_of_two(examples * size.rows / size.examples), MOST_ROWS)


def choose_training(recipe: Recipe, usual: UsualRate, hidden: int, size: DataSize | None) -> list[Choice]:
    """Choose each key of `train` that is `auto`. Without `size`, the length of the run is not chosen."""
    train = recipe.train
    choices = []
    rows = batch_size(train, size)
    if train.batch_size is None:
        choices.append(Choice("train.batch_size", rows, _describe_batch(rows, size)))

    steps = train.steps
    if steps is None and size:
        epoch_steps = math.ceil(size.rows / rows)
        epochs = train.epochs or min(math.ceil(ENOUGH_STEPS / epoch_steps), MOST_EPOCHS)
        steps = steps_in(epochs, epoch_steps)
        if train.epochs is None:
            reason = f"An epoch is {epoch_steps:,} step(s), and a run gets up to {MOST_EPOCHS} to reach {ENOUGH_STEPS}."
            choices.append(Choice("train.epochs", epochs, reason))
    if train.learning_rate is None:
        choices.insert(0, _choose_rate(recipe, usual, hidden, steps or ENOUGH_STEPS))
    if steps and train.warmup_steps is None and train.warmup_ratio is None:
        choices += _choose_warmup(train, steps)
    return choices


def steps_in(epochs: float, epoch_steps: int) -> int:
    """Count the steps of so many epochs. A fraction is rounded up, but not for the error of a float."""
    return max(math.ceil(round(epochs * epoch_steps, 6)), 1)


def choose_answer_length(recipe: Recipe, usual_answer: float | None) -> list[Choice]:
    """Choose how long the answers to held-out prompts may be.

    `usual_answer` is the mean length of the evaluation rows' own answers, or None if the rows are prompts.
    """
    if recipe.evaluate.max_new_tokens is not None or not recipe.evaluate.answers_rows:
        return []
    if usual_answer is None:
        limit = max(recipe.data.completion_length, SHORTEST_ANSWER_LIMIT)
        return [Choice("evaluate.max_new_tokens", limit, "An answer has at least the room that it has in training.")]
    ample = SHORTEST_ANSWER_LIMIT * math.ceil(ANSWER_ROOM * usual_answer / SHORTEST_ANSWER_LIMIT)
    limit = max(min(ample, recipe.data.max_length), SHORTEST_ANSWER_LIMIT)
    return [Choice("evaluate.max_new_tokens", limit, f"The evaluation rows' answers have about {usual_answer:,.0f}.")]


def with_choices(recipe: Recipe, choices: list[Choice]) -> Recipe:
    for choice in choices:
        section, key = choice.key.split(".")
        changed = getattr(recipe, section).model_copy(update={key: choice.value})
        recipe = recipe.model_copy(update={section: changed})
    return recipe


def _choose_rate(recipe: Recipe, usual: UsualRate, hidden: int, steps: int) -> Choice:
    """The best rate falls as models widen and runs lengthen, and is about ten times as high under LoRA."""
    trained = short_name(recipe.method)
    if recipe.model.from_scratch:
        trained = "random weights"
        usual = FROM_SCRATCH
    rate = usual.rate
    reason = f"The usual rate for {trained} is {rate:g}"
    if recipe.model.lora:
        rate *= LORA_FACTOR
        reason += f", times {LORA_FACTOR} for LoRA"
    optimizer = recipe.train.optimizer_facts
    if optimizer.rate_factor != 1:
        rate *= optimizer.rate_factor
        reason += f", times {optimizer.rate_factor} for {optimizer.title}"
    for_short_run = min(math.sqrt(max(ENOUGH_STEPS / steps, 1)), MOST_FOR_SHORT_RUN)
    factor = float(f"{min(for_short_run * USUAL_HIDDEN / hidden, usual.most_factor):.2g}")
    if factor != 1:
        rate *= factor
        reason += f", times {factor:g} for a model of width {hidden:,}"
    if factor != 1 and for_short_run > 1:
        reason += f" and only {steps} step(s)"
    if is_users(recipe.train.optimizer):
        reason += f". That is AdamW's rate, which suits {short_name(recipe.train.optimizer)} if its steps are as large"
    return Choice("train.learning_rate", float(f"{rate:.2g}"), f"{reason}.")


def _describe_batch(rows: int, size: DataSize | None) -> str:
    if size is None:
        return "There is no training data to go by."
    examples = min(rows, size.rows) * size.examples / size.rows
    return f"A step then has about {examples:,.0f} of the {size.examples:,} examples."


def _choose_warmup(train: Train, steps: int) -> list[Choice]:
    warmup = min(int(WARMUP_SHARE * steps), MOST_WARMUP_STEPS)
    reason = f"It is a tenth of the {steps:,} step(s), rounded down, and at most {MOST_WARMUP_STEPS}."
    choices = [Choice("train.warmup_steps", warmup, reason)]
    if warmup and train.warmup_start is None:
        start = float(f"{1 / (warmup + 1):.2g}")
        choices.append(Choice("train.warmup_start", start, "So the first step already learns."))
    return choices


def _power_of_two(value: float) -> int:
    """Return the power of two that is nearest by ratio, and at least 1."""
    return 2 ** max(round(math.log2(value)), 0)
