"""The gate's rules decide whether a run may be promoted and published."""

from collections.abc import Mapping, Sequence

from tpu_engine.errors import BadInput
from tpu_engine.methods.registry import main_score, method_of, score_sign
from tpu_engine.protocol.results import GateCheck, Verdict
from tpu_engine.protocol.stages.evaluate import Evaluation, numbers
from tpu_engine.recipe import Recipe

ROUNDING = 1e-6  # Equal models differ by this much between two programs, which is no regression.
Limits = Mapping[str, float | str]
"""Each score has a limit. A string is a percentage of the other model's score."""


def check_score_names(recipe: Recipe, has_rows: bool) -> None:
    """Refuse, before training, a recipe that decides by a score which will not be measured."""
    if not has_rows and (recipe.evaluate.every or recipe.evaluate.metrics):
        raise BadInput("evaluate.every and evaluate.metrics need evaluation rows, and there are none")
    known = [score.name for score in method_of(recipe).scores(recipe)]
    known += [metric.rpartition(":")[2] for metric in recipe.evaluate.metrics]

    def require(key: str, name: str) -> None:
        if not (has_rows and name in known):
            there = f"the scores are {', '.join(known)}" if has_rows else "there are no evaluation rows"
            raise BadInput(f"{key}: '{name}' will not be measured; {there}")

    if recipe.evaluate.selects:
        require("evaluate.best_by", recipe.evaluate.best_by or main_score(recipe))
    for rule, limits in _limits(recipe).items():
        for name in limits:
            is_of_a_task = "/" in name and recipe.evaluate.tasks  # Only the harness knows those names.
            if not is_of_a_task:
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
    if name not in measured:
        raise BadInput(f"gate.{rule}: '{name}' was not measured; the scores are {', '.join(measured)}")
    value = measured[name]
    if rule == "min":
        return GateCheck(passed=value >= float(limit), text=f"{name} is {value:.4g}; the minimum is {limit:.4g}")
    if rule == "max":
        return GateCheck(passed=value <= float(limit), text=f"{name} is {value:.4g}; the maximum is {limit:.4g}")
    other = scores[rule][name]
    allowed = abs(other) * float(limit.removesuffix("%")) / 100 if isinstance(limit, str) else limit
    regression = score_sign(recipe, name) * (other - value)
    text = f"{name} is {value:.4g}; the {rule}'s is {other:.4g} and it may be worse by {allowed:.4g}"
    return GateCheck(passed=regression <= allowed + ROUNDING, text=text)
