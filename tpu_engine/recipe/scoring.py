"""The recipe's `evaluate` and `gate` sections."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from tpu_engine.recipe.frozen_defaults import stated_settings
from tpu_engine.recipe.section import Auto, Listed, Location, Section
from tpu_engine.recipe.user_code import Function

SHORTEST_ANSWER_LIMIT = 128

Allowance = NonNegativeFloat | Annotated[str, Field(pattern=r"^\d+(\.\d+)?%$")]
"""In the score's own unit, or as a percentage of the other model's score."""


class Evaluate(Section):
    """[evaluation.md](evaluation.md) describes the scores and their intervals."""

    prompts: Annotated[list[str], Listed] = []
    """Answered greedily by each model, for the terminal and the report."""
    shown_answers: NonNegativeInt = 3
    """How many held-out prompts the base and the tuned model answer for [the report](evaluation.md#held-out-answers),
    with up to 64 tokens each. 0 turns that off."""
    max_new_tokens: Annotated[PositiveInt | None, Auto] = None
    """The most tokens of an answer. `auto` is 128 or, for `metrics`, enough for three times the mean of the held-out
    answers, up to `data.max_length`; where rows are prompts, it is what training samples."""
    metrics: Annotated[list[Literal["exact_match", "gsm8k", "math", "bleu", "chrf"] | Function], Listed] = []
    """Scores of greedy answers to the held-out prompts, against each row's last answer: `exact_match`, `gsm8k`, `math`,
    `bleu`, `chrf` (sacrebleu's defaults) and `FILE.py:FUNCTION`, [written as for GRPO](alignment.md#grpo). Higher
    counts as better. Rows with images are refused."""
    max_generated: PositiveInt = 500
    """How many held-out examples are answered. They are spread evenly over all of them."""
    tasks: Annotated[list[str], Listed] = []
    """lm-evaluation-harness tasks. They need the `benchmarks` extra and a decoder, and run without the chat template.
    Scores are named `TASK/METRIC`."""
    task_folder: Location | None = None
    """A folder of task files, used in place of the harness's own. It is sent to the hosts, with its data files."""
    task_limit: PositiveInt | None = None
    """The most documents of each task."""
    every: PositiveInt | None = None
    """Evaluate every so many steps of training too, without `prompts` and `tasks`; the scores go under `eval` in that
    step's metrics row."""
    best_by: str | None = None
    """The score that `keep_best` and `patience` go by. Absent, `loss`; for GRPO, `reward`."""
    keep_best: bool = False
    """Export the best evaluated step, not the last."""
    patience: PositiveInt | None = None
    """Stop after so many evaluations without a new best."""

    @model_validator(mode="after")
    def _consistent(self) -> "Evaluate":
        if self.selects and not self.every:
            raise ValueError("keep_best and patience need `every`, the number of steps between evaluations")
        if self.best_by and not self.selects:
            raise ValueError("best_by needs keep_best or patience")
        if (self.task_folder or self.task_limit) and not self.tasks:
            raise ValueError("task_folder and task_limit need tasks")
        return self

    @property
    def selects(self) -> bool:
        """Whether evaluation decides the final weights."""
        return self.keep_best or self.patience is not None

    @property
    def answer_length(self) -> int:
        """The most tokens of an answer, also while `max_new_tokens` is left open."""
        return self.max_new_tokens or SHORTEST_ANSWER_LIMIT

    def scoring(self) -> dict[str, JsonValue]:
        """The settings on which a model's scores depend."""
        settings = self.model_copy(update={"max_new_tokens": self.answer_length})
        return stated_settings(settings, exclude={"every", "best_by", "keep_best", "patience"})


class Gate(Section):
    """[The gate](evaluation.md#the-gate) compares scores, not their intervals. `gate: {}` is a working gate."""

    min: dict[str, float] = {}
    """The least that each named score may be: `{exact_match: 0.6}`."""
    max: dict[str, float] = {}
    """The most that each named score may be: `{loss: 1.5}`."""
    base: dict[str, Allowance] | None = None
    """The largest regression from the base model in each named score: `{loss: 0}` or `{loss: 1%}`. Absent, none in
    `loss` (for GRPO, `reward`). `{}` turns the check off, and also accepts a model that training did not change."""
    champion: dict[str, Allowance] | None = None
    """The same, from the champion."""
