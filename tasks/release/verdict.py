"""Whether a run may be promoted and published."""

from typing import Any

from tpu_engine.errors import BadInput
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.scoring import sign

PAIRS = ["loss", "accuracy", "margin", "chosen_reward", "rejected_reward"]
OWN_SCORES = {"sft": ["loss", "perplexity"], "dpo": PAIRS, "reward": PAIRS, "orpo": [*PAIRS, "nll", "odds_loss"]}
ROUNDING = 1e-6  # Equal models differ by this much between two programs, which is no regression.


def main_score(recipe: Recipe) -> str:
    return "reward" if recipe.method == "grpo" else "loss"


def numbers(scores: dict[str, Any]) -> dict[str, float]:
    """A model's scores, without its intervals and answers."""
    return {name: value for name, value in scores.items() if isinstance(value, float)}


def check_names(recipe: Recipe, has_rows: bool) -> None:
    """Before training: the scores that the recipe decides by must be ones that will be measured."""
    grpo = ["reward", "completion_length", *(f"reward_{source.name}" for source in recipe.grpo.rewards)]
    known = [*OWN_SCORES.get(recipe.method, grpo), *(name.rpartition(":")[2] for name in recipe.evaluate.metrics)]
    if not has_rows and (recipe.evaluate.every or recipe.evaluate.metrics):
        raise BadInput("evaluate.every and evaluate.metrics need evaluation rows, and there are none")
    asked = [("evaluate.best_by", recipe.evaluate.best_by or known[0])] * recipe.evaluate.selects
    asked += [(f"gate.{rule}", name) for rule, limits in _rules(recipe).items() for name in limits]
    for key, name in asked:
        if not (name in known and has_rows) and not ("/" in name and recipe.evaluate.tasks and key.startswith("gate")):
            there = f"the scores are {', '.join(known)}" if has_rows else "there are no evaluation rows"
            raise BadInput(f"{key}: '{name}' will not be measured; {there}")


def _rules(recipe: Recipe) -> dict[str, dict[str, Any]]:
    rules = recipe.gate.model_dump() if recipe.gate else {}
    return {rule: {main_score(recipe): 0.0} if limits is None else limits for rule, limits in rules.items()}


def verdict(recipe: Recipe, scores: dict[str, dict[str, Any]]) -> dict[str, Any]:
    checks = []
    for rule, limits in _rules(recipe).items():
        for name, limit in limits.items() if rule != "champion" or "champion" in scores else ():
            if name not in numbers(scores["tuned"]):
                raise BadInput(
                    f"gate.{rule}: '{name}' was not measured; the scores are {', '.join(numbers(scores['tuned']))}"
                )
            value = scores["tuned"][name]
            if rule in ("min", "max"):
                passed, text = value >= limit if rule == "min" else value <= limit, f"the {rule}imum is {limit:.4g}"
            else:
                other = scores[rule][name]
                allowed = abs(other) * float(limit[:-1]) / 100 if isinstance(limit, str) else limit
                passed = sign(name) * (other - value) <= allowed + ROUNDING
                text = f"the {rule}'s is {other:.4g} and it may be worse by {allowed:.4g}"
            checks.append({"passed": passed, "text": f"{name} is {value:.4g}; {text}"})
    reasons = [check["text"] for check in checks if not check["passed"]]
    return {"passed": not reasons, "reason": ". ".join(reasons) or None, "checks": checks}
