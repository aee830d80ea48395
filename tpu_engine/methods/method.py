"""The record of all that differs between methods. No other code tests a method's name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tpu_engine.data.audit.records import SideAudit
from tpu_engine.data.encoding.example_types import ExampleType
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.agent import AgentKeys
from tpu_engine.recipe.defaults import Choice, UsualRate
from tpu_engine.recipe.schema import METHODS
from tpu_engine.recipe.section import Quantization

LIKELIHOOD_RATE = UsualRate(2e-5, most_factor=10)
"""This suits a method that learns to predict text. Those that compare answers do more harm at too high a rate."""


class Score(NamedTuple):
    name: str
    lower_is_better: bool = False


PAIR_SCORES = [
    Score("loss", lower_is_better=True),
    Score("accuracy"),
    Score("margin"),
    Score("chosen_reward"),
    Score("rejected_reward"),
]
"""`pairs.pair_means` measures these scores."""


AGENT_SCORES = [Score("turns"), Score("tool_calls"), Score("tool_errors", lower_is_better=True)]
"""Episodes with tools or an environment have these scores too."""

START_MODEL = [
    f"model.{key}"
    for key in ("source", "revision", "adapter", "adapter_revision", "add_tokens", "config", "from_scratch")
]
"""These keys choose the model before training, and so change the scores that are measured against it."""
SAMPLE_LENGTH = ["data.max_completion_length", "data.max_length"]
"""These keys limit a sampled answer, and so change the scores of such answers."""


class OtherModel(NamedTuple):
    """A model that a method needs beside the one that it trains. It is pinned, checked and converted like that one."""

    role: str  # The report calls it this.
    source: str
    revision: str | None
    source_key: str  # The recipe has the source and the revision under these two dotted keys.
    revision_key: str
    is_classifier: bool = False  # Otherwise it is a language model with the trained one's vocabulary.
    stays_loaded: bool = False  # If so, it takes memory during training.
    quantize: Quantization | None = None


@dataclass(frozen=True, kw_only=True)
class Method:
    """All that is known of a way to train without loading JAX."""

    example_type: ExampleType
    """This says how a row of data becomes an example."""
    objective: Callable[[Recipe], object]
    """This function imports JAX and returns the method's `Objective`. Only jobs call it."""
    scores: Callable[[Recipe], list[Score]]
    """The objective measures these on held-out rows. By default, the gate and `keep_best` go by the first.

    If the training steps log the first too, progress lines and charts show it in the place of the loss.
    """
    section: str | None = None
    """The method's settings are in this section of the recipe, which therefore enters the run's fingerprint."""
    learning_rate: UsualRate = LIKELIHOOD_RATE
    """`train.learning_rate: auto` starts from this rate."""

    scale_keys: Callable[[Recipe, str], list[str]] = lambda recipe, score: list(METHODS)
    """These dotted keys change what a score measures, so runs that differ in one are not ranked by that score.

    By default, all the keys of the methods' sections do.
    """
    stand_in_score: str | None = None
    """Runs whose main scores do not compare are ranked by this one. It must be a share of the examples."""
    other_models: Callable[[Recipe], list[OtherModel]] = lambda recipe: []
    graders: Callable[[Recipe], list[str]] = lambda recipe: []
    """The method calls these built-in graders and functions of the user's."""
    agent_keys: Callable[[Recipe], AgentKeys | None] = lambda recipe: None
    """If the method samples episodes, this gives the section that may name their tools and environment."""
    try_rewards: Callable[[Recipe, dict[str, Any], list[Any]], None] = lambda recipe, loaded, episodes: None
    """Given what each FILE.py:NAME stands for, this rewards a made-up group before training, or raises."""
    check: Callable[[Recipe], None] = lambda recipe: None
    """This raises `BadInput` for settings with which the method cannot train."""
    data_choices: Callable[[Recipe, SideAudit], list[Choice]] = lambda recipe, audit: []
    """Given the training rows, this chooses the keys of the method's section that are left to `auto`."""
    data_warnings: Callable[[Recipe, SideAudit], list[str]] = lambda recipe, audit: []
    """Given the training rows, this warns of settings that do not suit them."""
    row_width: Callable[[Recipe, int], int] = lambda recipe, prepared: prepared
    """Given the tokens in a prepared row, this counts those in a row that is trained on."""
    keeps_start_model: Callable[[Recipe], bool] = lambda recipe: False
    """This says whether a copy of the start model takes memory during training."""
    also_fingerprinted: Callable[[Recipe], Mapping[str, Any]] = lambda recipe: {}
    """These settings lie outside the method's section, and decide the weights under this method alone."""
    export_checks_own_loss: bool = True
    """If the loss samples answers or runs another model, this is false, and an export is checked by its likelihood."""
    uses_dropout: bool = False
    """If true, the config's dropout applies. It would blur a comparison of two passes' log-probabilities."""
    trains_classifier: bool = False
    """If true, the model gets a head that gives one score, in place of its language head."""
    decoders_only: bool = True
    """If true, models with an encoder are refused."""
    suggested_because: str | None = None
    """If there is such a reason, `podtune init` chooses this method for rows that suit its examples."""
