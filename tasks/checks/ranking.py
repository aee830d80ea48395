"""A sweep ranks by a score that means the same in every run, and is measured on the same rows."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tasks.release.catalogue import differing_settings
from tpu_engine.data.audit.records import scores_training_data
from tpu_engine.data.packed.holdout import spread_evenly
from tpu_engine.data.preparation import Prepared
from tpu_engine.data.rows import Rows
from tpu_engine.errors import BadInput
from tpu_engine.evaluation.score_names import answer_scores, is_of_a_task, is_win_rate, known_scores, without_set
from tpu_engine.methods.method import START_MODEL
from tpu_engine.methods.registry import main_score, method_of
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.defaults import is_packed

LENGTH_LIMITS = {"max_length", "max_prompt_length", "max_completion_length", "truncation"}


@dataclass(frozen=True)
class HeldOut:
    """This describes the held-out rows of one run of a sweep, so that they can be compared with another's."""

    examples: list[bytes]
    """Each example has a hash, in the order in which they are scored."""
    labels: list[bytes]
    """Each example's supervised tokens have a hash, and these are sorted."""
    origin: list[Any]
    """These settings chose the rows and cut them. They are the same under any tokenizer or template."""
    is_in_file_order: bool
    is_training_data: bool

    @classmethod
    def of(cls, recipe: Recipe, data: Prepared) -> "HeldOut":
        audit = data.audit["eval"]
        assert data.eval and audit
        rows = Rows(data.eval)
        examples = list(_examples(rows))
        hashes = [_hash(tokens["ids"], tokens["supervised"]) for tokens in examples]
        if method_of(recipe).example_type.prompts_only:  # The same prompt may have another answer.
            hashes = [own + repr(rows.note(index)).encode() for index, own in enumerate(hashes)]
        sources = [source.model_dump(exclude={"weight"}) for source in [*recipe.data.train, *(recipe.data.eval or [])]]
        drawn = [recipe.seed, recipe.data.holdout] if recipe.data.eval is None else None
        cut = recipe.data.model_dump(include=LENGTH_LIMITS) if audit["truncated"] else None
        left_out = [row for row in audit["dropped_rows"] if row["reason"] == "trained_on"]
        return cls(
            examples=hashes,
            labels=sorted(_hash(tokens["ids"][tokens["supervised"]]) for tokens in examples),
            origin=[sources, drawn, cut, len(examples), left_out],
            is_in_file_order=not is_packed(recipe) or method_of(recipe).example_type.prompts_only,
            is_training_data=scores_training_data(data.audit),
        )


def ranking_score(points: Sequence[Recipe], by: str | None, held_out: Sequence[HeldOut] = ()) -> str:
    """Choose the score that was asked for, or else the main one. Another stands in if the main one does not compare.

    `held_out` has the runs' rows, where those may differ.
    """
    recipe = points[0]
    asked = by or recipe.evaluate.best_by
    known = known_scores(recipe, recipe.data.set_names)
    if asked and asked not in known and not is_of_a_task(recipe, asked):
        raise BadInput(f"by: '{asked}' will not be measured; the scores are {', '.join(known)}")
    wanted = asked or main_score(recipe)
    problem = _why_incomparable(wanted, points, held_out)
    if problem is None:
        return wanted
    comparable = [name for name in known if _why_incomparable(name, points, held_out) is None]
    stand_in = method_of(recipe).stand_in_score
    if not asked and stand_in and stand_in in comparable:
        return stand_in
    choices = f"one of {', '.join(comparable)}" if comparable else "a score of evaluate.metrics or evaluate.tasks"
    remedy = f"set the `by` parameter to {choices}"
    raise BadInput(f"vary: the runs cannot be ranked by {wanted}, since {problem}, or {remedy}")


def _why_incomparable(name: str, points: Sequence[Recipe], held_out: Sequence[HeldOut]) -> str | None:
    """Return the cause and a remedy, if the score would not mean the same in every run."""
    recipe = points[0]
    if is_of_a_task(recipe, name):
        return None
    for other in points[1:]:
        if key := _rescaling_key(name, recipe, other):
            return f"{key} changes what that measures; keep it the same"
    if not all(_are_same_rows(name, recipe, held_out[0], other) for other in held_out[1:]):
        return (
            "it would be measured on other rows or tokens in each; give all of them one data.eval "
            "that is not trained on and that fits data.max_length"
        )
    return None


def _rescaling_key(name: str, first: Recipe, second: Recipe) -> str | None:
    """Return a key in which two recipes differ, and on which the meaning of this score depends."""
    if is_win_rate(first, name):
        keys = [*START_MODEL, "evaluate.judge"]
    elif _is_of_answers(first, name):
        return None
    else:
        keys = [key for each in (first, second) for key in method_of(each).scale_keys(each, without_set(each, name))]
    differing = differing_settings(first, second, inside_lists=True)
    return next((found for found in differing for key in keys if f"{found}.".startswith(f"{key}.")), None)


def _are_same_rows(name: str, recipe: Recipe, first: HeldOut, second: HeldOut) -> bool:
    """A metric or a share needs only the same rows. Any other score is a sum over their labels, and needs those too."""
    if first.is_training_data != second.is_training_data:
        return False
    is_metric = _is_of_answers(recipe, name)
    most = recipe.evaluate.max_generated if is_metric else None
    if sorted(spread_evenly(first.examples, most)) == sorted(spread_evenly(second.examples, most)):
        return True
    if first.origin != second.origin:
        return False
    if most is not None:
        return len(first.examples) <= most or (first.is_in_file_order and second.is_in_file_order)
    return without_set(recipe, name) == method_of(recipe).stand_in_score or first.labels == second.labels


def _is_of_answers(recipe: Recipe, name: str) -> bool:
    return without_set(recipe, name) in answer_scores(recipe) or is_win_rate(recipe, name)


def _examples(rows: Rows) -> Iterator[dict[str, np.ndarray]]:
    for index, length in enumerate(rows.lengths):
        row = rows.take([index], length)
        for number in range(1, row["segments"].max() + 1):
            yield {name: row[name][row["segments"] == number] for name in ("ids", "supervised")}


def _hash(*arrays: np.ndarray) -> bytes:
    return hashlib.blake2b(b"".join(array.tobytes() for array in arrays), digest_size=16).digest()
