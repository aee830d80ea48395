"""Signs in GRPO's metrics that a run is learning nothing, or learning to say nothing."""

import math
import statistics
from collections import deque
from collections.abc import Sequence

from tpu_engine.storage.runs import MetricsRow

WINDOW = 5  # A sign is judged over so many steps, so that no single one decides.
MOST_WITHOUT_SIGNAL = 0.9  # This is a share of a window's groups.
COLLAPSED_LENGTH = 0.25  # This is a share of the length in the run's first window.


class WarningSigns:
    """Watches a job's steps, and gives each warning once."""

    def __init__(self, earlier: Sequence[MetricsRow]) -> None:
        """`earlier` has the steps that the run logged before this job."""
        self.first_lengths = [row["completion_length"] for row in earlier[:WINDOW]]
        self.recent: deque[MetricsRow] = deque(maxlen=WINDOW)
        self.checks = [self._lost_signal, self._collapse]

    def add(self, row: MetricsRow) -> list[str]:
        """Take a step's metrics, and return the warnings that it brings."""
        if len(self.first_lengths) < WINDOW:
            self.first_lengths.append(row["completion_length"])
        self.recent.append(row)
        if len(self.recent) < WINDOW:
            return []
        found = {check: sentence for check in self.checks if (sentence := check())}
        self.checks = [check for check in self.checks if check not in found]
        return list(found.values())

    def _mean(self, name: str) -> float:
        return statistics.fmean(row.get(name, math.nan) for row in self.recent)

    def _lost_signal(self) -> str | None:
        share = self._mean("no_signal")
        if share < MOST_WITHOUT_SIGNAL:
            return None
        remedy = "try a larger grpo.group_size, a graded reward or easier prompts"
        if self._mean("truncated") > 0.5:
            remedy = "raise data.max_completion_length, since most answers were truncated"
        reward = self._mean("reward")
        return (
            f"In {WINDOW} steps in a row, {share:.0%} of the groups taught nothing: their answers had equal rewards, "
            f"or were left out of the loss. Unless a mean reward of {reward:.3g} shows the task solved, {remedy}."
        )

    def _collapse(self) -> str | None:
        first = statistics.fmean(self.first_lengths)
        length = self._mean("completion_length")
        if length >= COLLAPSED_LENGTH * first:
            return None
        return (
            f"The answers have shrunk from {first:.0f} tokens to {length:.1f}. Unless they should be that short, "
            "look at the logged samples, and at what the rewards give to an empty answer."
        )
