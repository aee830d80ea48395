"""The gate's rules decide whether a run may be promoted and published."""

from collections.abc import Mapping, Sequence

from tpu_engine.data.audit.records import SideAudit
from tpu_engine.errors import BadInput
from tpu_engine.evaluation.score_names import EVEN, WIN_RATE, WIN_RATES, is_of_a_task, is_win_rate, known_scores
from tpu_engine.methods.registry import main_score, score_sign
from tpu_engine.protocol.results import GateCheck, Verdict
from tpu_engine.protocol.stages.evaluate import Evaluation, numbers
from tpu_engine.recipe import Recipe

ROUNDING = 1e-6  # Equal models differ by this much between two programs, which is no regression.
Limits = Mapping[str, float | str]
"""Each score has a limit. A string is a percentage of the other model's score."""


def check_score_names(recipe: Recipe, held_out: SideAudit | None) -> None:
    """Refuse, before training, a recipe that decides by a score which will not be measured."""
    settings = recipe.evaluate
    if not held_out and (settings.every or settings.answers_rows):
        raise BadInput("evaluate.every, evaluate.metrics and evaluate.judge need evaluation rows, and there are none")
    if both := set(recipe.data.set_names) & set(settings.tasks):
        raise BadInput(f"data: {min(both)} names both a source and a task, whose scores could not be told apart")

    def require(key: str, name: str, in_training: bool = False) -> None:
        known = known_scores(recipe, held_out.get("sets", {}), in_training) if held_out else []
        if name not in known:
            there = f"the scores are {', '.join(known)}" if known else "there are no evaluation rows"
            raise BadInput(f"{key}: '{name}' will not be measured{' in training' * in_training}; {there}")

    if settings.selects:
        require("evaluate.best_by", settings.best_by or main_score(recipe), in_training=True)
    for rule, limits in _limits(recipe).items():
        for name in limits:
            if not is_of_a_task(recipe, name):
                require(f"gate.{rule}", name)


def judge(recipe: Recipe, scores: Evaluation, more: Sequence[GateCheck] = ()) -> Verdict:
    """Return the verdict of the recipe's own rules, and of `more` checks that were made elsewhere."""
    checks = [
        _check(recipe, scores, rule, name, limit)
        for rule, limits in _limits(recipe).items()
        if rule != "champion" or "champion" in scores
        for name, limit in limits.items()
    ]
    checks += more
    reasons = [check["text"] for check in checks if not check["passed"]]
    return Verdict(passed=not reasons, reason=". ".join(reasons) or None, checks=checks)


def _limits(recipe: Recipe) -> dict[str, Limits]:
    """Return each gate rule's limits. Left out, `base` and `champion` allow no regression in the main score."""
    rules = recipe.gate.model_dump() if recipe.gate else {}
    return {rule: {main_score(recipe): 0.0} if limits is None else limits for rule, limits in rules.items()}


def _check(recipe: Recipe, scores: Evaluation, rule: str, name: str, limit: float | str) -> GateCheck:
    measured = numbers(scores["tuned"])
    if is_win_rate(recipe, name):
        return _check_win_rate(scores, rule, name, limit)
    if name not in measured:
        raise BadInput(f"gate.{rule}: '{name}' was not measured; the scores are {', '.join(measured)}")
    value = measured[name]
    if rule in ("min", "max"):
        return _check_bound(rule, name, value, float(limit))
    other = scores[rule][name]
    allowed = _allowance(limit, other)
    regression = score_sign(recipe, name) * (other - value)
    text = f"{name} is {value:.4g}; the {rule}'s is {other:.4g} and it may be worse by {allowed:.4g}"
    return GateCheck(passed=regression <= allowed + ROUNDING, text=text)


def _check_win_rate(scores: Evaluation, rule: str, name: str, limit: float | str) -> GateCheck:
    """Check a win rate. The rules for the base and the champion go by the rate against that model."""
    own_name = name.removesuffix(WIN_RATE) + WIN_RATES.get(rule, WIN_RATE)
    value = scores["tuned"].get(own_name)
    if value is None:
        return GateCheck(passed=False, text=f"there is no {own_name}, since most of the verdicts are unreadable")
    if rule in ("min", "max"):
        return _check_bound(rule, name, value, float(limit))
    least = EVEN - _allowance(limit, EVEN)
    text = f"{name} against the {rule} is {value:.4g}; the minimum is {least:.4g}"
    return GateCheck(passed=value >= least - ROUNDING, text=text)


def _check_bound(rule: str, name: str, value: float, limit: float) -> GateCheck:
    if rule == "min":
        return GateCheck(passed=value >= limit, text=f"{name} is {value:.4g}; the minimum is {limit:.4g}")
    return GateCheck(passed=value <= limit, text=f"{name} is {value:.4g}; the maximum is {limit:.4g}")


def _allowance(limit: float | str, other: float) -> float:
    return abs(other) * float(limit.removesuffix("%")) / 100 if isinstance(limit, str) else limit
