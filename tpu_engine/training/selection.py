"""Evaluation during training decides which step is best, and when to stop waiting for a better one."""

from tpu_engine.methods.registry import main_score, score_sign
from tpu_engine.recipe import Recipe


class Selection:
    """These scores choose the final step. Each checkpoint holds them, so a resume finds them as they were."""

    def __init__(self, recipe: Recipe, scores: dict[int, float] | None = None) -> None:
        self.settings = recipe.evaluate
        self.metric = self.settings.best_by or main_score(recipe)
        self.sign = score_sign(recipe, self.metric)
        self.scores = dict(scores or {})

    def is_due(self, step: int, steps: int) -> bool:
        return self.settings.every is not None and (step % self.settings.every == 0 or step == steps)

    def add(self, step: int, scores: dict[str, float]) -> None:
        if self.settings.selects:
            self.scores[step] = scores[self.metric]

    @property
    def best(self) -> int | None:
        """The best step has the best score. Of equal ones, it is the first."""
        return max(sorted(self.scores), key=lambda step: self.sign * self.scores[step], default=None)

    @property
    def kept(self) -> int | None:
        return self.best if self.settings.keep_best else None

    @property
    def out_of_patience(self) -> bool:
        if self.settings.patience is None or self.best is None:
            return False
        waited = [step for step in self.scores if step > self.best]
        return len(waited) >= self.settings.patience
