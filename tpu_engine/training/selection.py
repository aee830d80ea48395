"""Evaluation during training: which step is best, and when to stop waiting for a better one."""

from typing import Any

from tpu_engine.errors import BadInput
from tpu_engine.recipe import Recipe

LOWER_IS_BETTER = ("loss", "perplexity", "nll", "odds_loss")


class Selection:
    """Its memory is the run's logged rows, so a resume finds it as it was."""

    def __init__(self, recipe: Recipe, logged: list[dict[str, Any]]) -> None:
        self.settings = recipe.evaluate
        self.metric = self.settings.best_by or ("reward" if recipe.method == "grpo" else "loss")
        self.history: dict[int, float] = {}
        for row in logged:
            self.add(row["step"], row.get("eval"))

    def is_due(self, step: int, steps: int) -> bool:
        return self.settings.every is not None and (step % self.settings.every == 0 or step == steps)

    def add(self, step: int, scores: dict[str, float] | None) -> None:
        if not (scores and self.settings.selects):
            return
        if self.metric not in scores:
            raise BadInput(f"evaluate.best_by: there is no score '{self.metric}'; there are {', '.join(scores)}")
        self.history[step] = scores[self.metric] * (1 if self.metric in LOWER_IS_BETTER else -1)

    @property
    def best(self) -> int:
        return min(self.history, key=self.history.__getitem__, default=0)

    @property
    def kept(self) -> int | None:
        return self.best if self.settings.keep_best else None

    @property
    def out_of_patience(self) -> bool:
        waited = sum(step > self.best for step in self.history)
        return self.settings.patience is not None and waited >= self.settings.patience
