"""The record of supervised fine-tuning."""

from tpu_engine.data.encoding import example_types
from tpu_engine.methods.method import Method, Score
from tpu_engine.recipe import Recipe


def _objective(recipe: Recipe) -> object:
    from tpu_engine.methods.sft.objective import SftObjective

    return SftObjective()


METHOD = Method(
    example_type=example_types.SINGLE,
    objective=_objective,
    scores=lambda recipe: [Score("loss", lower_is_better=True), Score("perplexity", lower_is_better=True)],
    scale_keys=lambda recipe, score: [],
    suggested_because="The model learns to write the rows' answers, or their text.",
    uses_dropout=True,
    decoders_only=False,
)
