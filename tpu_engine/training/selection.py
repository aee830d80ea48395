"""Evaluation during training: which step is best, and when to stop waiting for a better one."""

from typing import Any

from tpu_engine.evaluation.gate import main_score
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.scoring import sign


class Selection:
    """Its memory is the run's logged rows, so a resume finds it as it was."""

    def __init__(self, recipe: Recipe, logged: list[dict[str, Any]]) -> None:
        self.settings = recipe.evaluate
        self.metric = self.settings.best_by or main_score(recipe)
        self.history: dict[int, float] = {}
        for row in logged:
            self.add(row["step"], row.get("eval"))

    def is_due(self, step: int, steps: int) -> bool:
        return self.settings.every is not None and (step % self.settings.every == 0 or step == steps)

    def add(self, step: int, scores: dict[str, float] | None) -> None:
        if scores and self.settings.selects:
            self.history[step] = sign(self.metric) * scores[self.metric]

    @property
    def best(self) -> int:
        return max(self.history, key=self.history.__getitem__, default=0)

    @property
    def kept(self) -> int | None:
        return self.best if self.settings.keep_best else None

    @property
    def out_of_patience(self) -> bool:
        waited = sum(step > self.best for step in self.history)
        return self.settings.patience is not None and waited >= self.settings.patience
