"""The recipe's `evaluate` and `gate` sections."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from tpu_engine.recipe.endpoint import Judge
from tpu_engine.recipe.frozen_defaults import stated_settings
from tpu_engine.recipe.section import Auto, Listed, Location, Section
from tpu_engine.recipe.user_code import Function

SHORTEST_ANSWER_LIMIT = 128
CORPUS_METRICS = ("bleu", "chrf")  # These score all answers together, so no answer passes or fails them.
TASK_KEYS = ("task_folder", "task_limit", "apply_chat_template", "num_fewshot", "think_end_token")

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
    """The most tokens of an answer. `auto` is 128 or, for `metrics` and `judge`, three times the mean of the held-out
    answers, up to `data.max_length`; where rows are prompts, it is what training samples."""
    metrics: Annotated[list[Literal["exact_match", "gsm8k", "math", "bleu", "chrf"] | Function], Listed] = []
    """Scores of greedy answers to the held-out prompts, against each row's last answer: `exact_match`, `gsm8k`, `math`,
    `bleu`, `chrf` (sacrebleu's defaults) and `FILE.py:FUNCTION`, [written as for GRPO](alignment.md#grpo). Higher
    counts as better."""
    max_generated: PositiveInt = 500
    """How many held-out examples are answered, spread evenly: of each named set, and of the rest."""
    samples: int | None = Field(default=None, ge=2, le=1024)
    """Each held-out prompt also gets so many sampled answers, which give [`pass@1` to `pass@N`](evaluation.md#passk).
    An answer passes if the first of `metrics`, other than `bleu` and `chrf`, gives it more than 0."""
    temperature: PositiveFloat = 1.0
    """The temperature of those samples."""
    judge: Judge | None = None
    """Another model compares the answers, or grades them by a rubric."""
    tasks: Annotated[list[str], Listed] = []
    """lm-evaluation-harness tasks. They need the `benchmarks` extra and a decoder. Scores are named `TASK/METRIC`."""
    task_folder: Location | None = None
    """A folder of task files, used in place of the harness's own. It is sent to the hosts, with its data files."""
    task_limit: PositiveInt | None = None
    """The most documents of each task."""
    apply_chat_template: Annotated[bool | None, Auto] = None
    """Whether [tasks](evaluation.md#harness-tasks) are asked through the chat template. `auto` does so if there is
    one, and `data.chat` is on."""
    num_fewshot: NonNegativeInt | None = None
    """Examples before each task's question; absent, as many as the task says."""
    think_end_token: str | None = None
    """A task is given only what follows this mark. Absent, it is the template's end of reasoning, and `""` is none."""
    every: PositiveInt | None = None
    """Evaluate every so many steps of training too, without `prompts`, `tasks` and `judge`; the scores go under `eval`
    in that step's metrics row."""
    best_by: str | None = None
    """The score that `keep_best` and `patience` go by. Absent, [the main score](evaluation.md#the-gate)."""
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
        if not self.tasks and (keys := [key for key in TASK_KEYS if getattr(self, key) is not None]):
            raise ValueError(f"{keys[0]} needs tasks")
        if self.samples and not self.pass_metric:
            raise ValueError("samples needs one of metrics that says whether an answer is right, such as exact_match")
        if self.temperature != 1 and not self.samples:
            raise ValueError("temperature needs samples; all other answers are greedy")
        return self

    @property
    def selects(self) -> bool:
        """Whether evaluation decides the final weights."""
        return self.keep_best or self.patience is not None

    @property
    def is_judged(self) -> bool:
        """Whether a judge compares the models' answers."""
        return self.judge is not None and self.judge.compare

    @property
    def answers_rows(self) -> bool:
        """Whether the models answer the held-out prompts."""
        return bool(self.metrics) or self.is_judged

    @property
    def answering_key(self) -> str:
        """This key asks for those answers, and is named if they cannot be made."""
        return "evaluate.metrics" if self.metrics else "evaluate.judge"

    @property
    def pass_metric(self) -> str | None:
        """This metric says whether a sample passes."""
        return next((metric for metric in self.metrics if metric not in CORPUS_METRICS), None)

    @property
    def answer_length(self) -> int:
        """The most tokens of an answer, also while `max_new_tokens` is left open."""
        return self.max_new_tokens or SHORTEST_ANSWER_LIMIT

    def scoring(self) -> dict[str, JsonValue]:
        """The settings on which a model's scores and answers depend. Which judge reads those is not among them."""
        settings = self.model_copy(update={"max_new_tokens": self.answer_length})
        unused = {"every", "best_by", "keep_best", "patience", "judge", *(() if self.tasks else TASK_KEYS)}
        stated = stated_settings(settings, exclude=unused)
        return stated | {"judge": True} if self.is_judged else stated


class Gate(Section):
    """[The gate](evaluation.md#the-gate) compares scores, not their intervals. `gate: {}` is a working gate."""

    min: dict[str, float] = {}
    """The least that each named score may be: `{exact_match: 0.6}`."""
    max: dict[str, float] = {}
    """The most that each named score may be: `{loss: 1.5}`."""
    base: dict[str, Allowance] | None = None
    """The largest regression from the base model in each named score: `{loss: 0}` or `{loss: 1%}`. Absent, none in
    the main score. `{}` turns the check off, and also accepts a model that training did not change."""
    champion: dict[str, Allowance] | None = None
    """The same, from the champion."""
