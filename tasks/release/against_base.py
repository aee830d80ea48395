"""These checks keep a run that learned nothing, or did harm, from promotion when its recipe has no rule for that."""

import math

from tasks.release.verdict import ROUNDING
from tasks.reporting.outcome import change_of
from tpu_engine.errors import BadInput
from tpu_engine.methods.registry import main_score, method_of, score_sign
from tpu_engine.protocol.results import GateCheck
from tpu_engine.protocol.stages.evaluate import Evaluation
from tpu_engine.protocol.stages.export import ExportResult
from tpu_engine.recipe import Recipe

NO_CHECKS = "`gate: {base: {}, champion: {}}`"


def gain_on_base(recipe: Recipe, scores: Evaluation, exported: ExportResult) -> float | None:
    """Return the main score's gain on the base, which is 0 if training changed nothing and None if it is unknown.

    A run that has no held-out scores goes by the few rows on which its export was checked.
    """
    name = main_score(recipe)
    if "start_loss" in exported and _is_same(exported["start_loss"], exported["trainer_loss"]):
        return 0.0
    if name in scores.get("tuned", {}):
        before = scores["base"][name]
        after = scores["tuned"][name]
    elif "start_loss" in exported and _export_measures_main_score(recipe):
        before = exported["start_loss"]
        after = exported["reloaded_loss"]
    else:
        return None
    return 0.0 if _is_same(before, after) else score_sign(recipe, name) * (after - before)


def require_a_comparison(recipe: Recipe, has_rows: bool) -> None:
    """Refuse, before training, to publish a run of which nothing could tell whether it is worse than its base."""
    if recipe.publish and not recipe.gate and not has_rows and not _export_measures_main_score(recipe):
        raise BadInput(
            f"publish: without held-out rows, nothing shows whether {recipe.method} made the model worse; "
            f"give data.eval, or publish unchecked with {NO_CHECKS}"
        )


def objections(recipe: Recipe, scores: Evaluation, exported: ExportResult) -> list[GateCheck]:
    """Return the failed check of a run that is no different from its base or, if there is no gate, is clearly worse."""
    gain = gain_on_base(recipe, scores, exported)
    name = main_score(recipe)
    if gain == 0 and not _accepts_no_gain(recipe):
        problem = f"training did not change the model's {name}"
    elif recipe.gate or gain is None or gain >= 0 or _may_be_chance(recipe, scores):
        return []
    else:
        problem = f"the model's {name} is worse than the base's by {-gain:.4g}"
    remedy = "`gate.base: {}`" if recipe.gate else NO_CHECKS
    return [GateCheck(passed=False, text=f"{problem}; {remedy} accepts such a run")]


def _accepts_no_gain(recipe: Recipe) -> bool:
    """Tell whether the gate's rule for the base is off, or allows the main score to get worse."""
    if recipe.gate is None or recipe.gate.base is None:
        return False
    allowance = recipe.gate.base.get(main_score(recipe), 0)
    return not recipe.gate.base or float(str(allowance).removesuffix("%")) > 0


def _may_be_chance(recipe: Recipe, scores: Evaluation) -> bool:
    """Tell whether the main score's change has an interval, and that interval holds zero."""
    difference = scores.get("tuned", {}).get("versus", {}).get("base", {}).get(main_score(recipe), {})
    return bool(difference.get("interval")) and change_of(recipe, scores).word == "unclear"


def _export_measures_main_score(recipe: Recipe) -> bool:
    return main_score(recipe) == "loss" and method_of(recipe).export_checks_own_loss


def _is_same(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=ROUNDING, abs_tol=ROUNDING)
