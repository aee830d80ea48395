"""This module says in words how a run ended, for the report and for Prefect."""

from typing import Any, Literal, NamedTuple

from tasks.release.verdict import ROUNDING
from tpu_engine.evaluation.score_names import WIN_RATE
from tpu_engine.methods.registry import main_score, score_sign
from tpu_engine.protocol.stages.evaluate import Evaluation, numbers
from tpu_engine.recipe import Recipe
from tpu_engine.storage.kept_checkpoints import kept_steps


class Change(NamedTuple):
    word: Literal["better", "worse", "unclear"]
    sentence: str


def change_of(recipe: Recipe, scores: Evaluation, is_training_data: bool = False) -> Change:
    """Say how training changed the main score, and what the judge made of the answers."""
    change = _change_of_main_score(recipe, scores, is_training_data)
    tuned = scores.get("tuned", {})
    if "judge" not in tuned or WIN_RATE not in tuned:
        return change
    judged = f"The judge gives it a win rate of {tuned[WIN_RATE]:.3g} against the base"
    if interval := tuned["intervals"].get(WIN_RATE):
        judged += " (95% interval {:.3g} to {:.3g})".format(*interval)
    return change._replace(sentence=f"{change.sentence} {judged}.")


def _change_of_main_score(recipe: Recipe, scores: Evaluation, is_training_data: bool) -> Change:
    """A change is clear if its 95% interval leaves out zero."""
    name = main_score(recipe)
    if name not in scores.get("tuned", {}):
        return Change("unclear", "Unclear: there were no held-out rows to score it on.")
    before = scores["base"][name]
    after = scores["tuned"][name]
    moved = f"{score_title(name, is_training_data)} went from {before:.4g} to {after:.4g}"
    interval = scores["tuned"].get("versus", {}).get("base", {}).get(name, {}).get("interval")
    if not interval:
        return Change("unclear", f"Unclear: {moved}, on too few rows to tell that from chance.")
    low, high = interval
    moved += f", by {after - before:+.3g} (95% interval {low:+.3g} to {high:+.3g})"
    gains = [score_sign(recipe, name) * end for end in interval]
    if min(gains) > ROUNDING:
        return Change("better", f"Better than the base model: {moved}.")
    if max(gains) < -ROUNDING:
        return Change("worse", f"Worse than the base model: {moved}.")
    return Change("unclear", f"Unclear: {moved}, which may be chance.")


def scores_in_words(scores: Any) -> str:
    """List one model's scores, as in "loss 1.25, accuracy 0.5"."""
    return ", ".join(f"{name} {value:.4g}" for name, value in numbers(scores).items())


def score_title(name: str, is_training_data: bool) -> str:
    """Title a score with the kind of rows that it was measured on."""
    return f"{name} on training data" if is_training_data else f"held-out {name}"


def saved_step(run_dir: str) -> int | None:
    """Return the newest step that a run has saved, 0 if there is none, or None if the store does not answer."""
    try:
        return max(kept_steps(run_dir), default=0)
    except Exception:  # A store that is away must not hide the stop.
        return None


def what_is_saved(run_dir: str) -> str:
    """Say what a run that was told to stop has saved, and where it would resume."""
    step = saved_step(run_dir)
    if step is None:
        return "Running the recipe again resumes from its last checkpoint."
    if not step:
        return "No step was saved, so running the recipe again trains from the start."
    return f"Step {step} is saved, and running the recipe again resumes from it."
