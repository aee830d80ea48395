"""The recipe's `evaluate` and `gate` sections. docs/evaluation.md says what each key does."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt, model_validator

from tpu_engine.recipe.method_sections import Function
from tpu_engine.recipe.section import Location, Section

LOWER_IS_BETTER = (
    "loss",
    "perplexity",
    "nll",
    "odds_loss",
    "word_perplexity",
    "byte_perplexity",
    "bits_per_byte",
    "ter",
)
Listed = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Allowance = NonNegativeFloat | Annotated[str, Field(pattern=r"^\d+(\.\d+)?%$")]
"""In the score's own unit, or as a percentage of the other model's score."""


def sign(score: str) -> int:
    """1 if more of it is better, else -1. A harness task's score is named TASK/METRIC."""
    return -1 if score.rpartition("/")[2] in LOWER_IS_BETTER else 1


class Evaluate(Section):
    prompts: Annotated[list[str], Listed] = []
    max_new_tokens: PositiveInt = 128
    metrics: Annotated[list[Literal["exact_match", "gsm8k", "bleu", "chrf"] | Function], Listed] = []
    max_generated: PositiveInt = 500
    tasks: Annotated[list[str], Listed] = []
    task_folder: Location | None = None
    task_limit: PositiveInt | None = None
    every: PositiveInt | None = None
    best_by: str | None = None
    keep_best: bool = False
    patience: PositiveInt | None = None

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

    def scoring(self) -> dict[str, Any]:
        """The settings on which a model's scores depend."""
        return self.model_dump(exclude={"every", "best_by", "keep_best", "patience"}, exclude_defaults=True)


class Gate(Section):
    """`base` and `champion` are the largest regressions allowed. Left out, each allows none in the main score."""

    min: dict[str, float] = {}
    max: dict[str, float] = {}
    base: dict[str, Allowance] | None = None
    champion: dict[str, Allowance] | None = None
