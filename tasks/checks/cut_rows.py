"""This check refuses to cut away much of the training data at a length that nobody chose."""

from tpu_engine.data.audit.records import Audit
from tpu_engine.errors import BadInput
from tpu_engine.methods.registry import method_of
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.data import DEFAULT_MAX_LENGTH

MOST_CUT = 0.1  # This is a share both of the rows and of their tokens.


def check_cut_rows(recipe: Recipe, audit: Audit) -> None:
    """A recipe that has another length, or says how to cut, gets what it asks for."""
    data = recipe.data
    train = audit["train"]
    has_chosen = data.max_length != DEFAULT_MAX_LENGTH or data.max_prompt_length or data.max_completion_length
    if train is None or has_chosen or data.truncation != "auto":
        return
    cut = train.get("tokens_cut", 0)
    share = cut / (cut + train["tokens"])
    if share > MOST_CUT and train["truncated"] > MOST_CUT * train["rows_used"]:
        kept = "keep_start" if method_of(recipe).example_type.answers == 1 else "keep_end"
        raise BadInput(
            f"data.max_length: {data.max_length:,} tokens would cut {train['truncated']:,} of the "
            f"{train['rows_used']:,} training rows, and lose {share:.0%} of the tokens; 99 rows of 100 need at most "
            f"{train['lengths']['p99']:,}. Raise it or, to cut them, set `data.truncation: {kept}`"
        )
