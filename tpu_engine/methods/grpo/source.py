"""GRPO's batches are made here: a group of episodes is played for each prompt of a step, and rewarded."""

from collections.abc import Callable

import jax
import numpy as np

from tpu_engine.data.rows import Rows
from tpu_engine.generation.graders.rewards import StepFacts
from tpu_engine.methods.batches import Batch, as_column
from tpu_engine.methods.grpo.rewards import Graded, Rewards
from tpu_engine.methods.grpo.rollouts import Groups, RewardedGroup
from tpu_engine.methods.grpo.warning_signs import WarningSigns
from tpu_engine.methods.objective import Mean, Means, Objective
from tpu_engine.methods.registry import method_of
from tpu_engine.methods.sampling_source import ChosenPrompts, SamplingSource
from tpu_engine.models.setup import Setup, Weights
from tpu_engine.protocol.events import LogEvent, emit
from tpu_engine.protocol.job import RunJob
from tpu_engine.storage.runs import MetricsRow, read_metrics
from tpu_engine.weights.sharded_model import ShardedModel

ScoreBatch = Callable[[Setup, Weights, Batch], jax.Array]
"""Such a function gives the log-probabilities of a batch's sampled tokens."""


class RolloutSource(SamplingSource):
    def __init__(
        self, objective: Objective, score: ScoreBatch, job: RunJob, model: ShardedModel, rows: Rows, training: bool
    ) -> None:
        super().__init__(objective, job, model, rows)
        self.score = score
        self.set_names = [] if training else rows.set_names()
        self.settings = model.recipe.grpo
        self.rewards = Rewards(job, model, self.user_code, rows.images.shape if rows.images else None)
        self.updates = objective.updates(model.recipe)
        self.signs = WarningSigns(read_metrics(job.run_dir) if training else [])
        self.start_weights = None
        if training and method_of(model.recipe).keeps_start_model(model.recipe):
            _, self.start_weights = model.start_model(job.converted)

    def complete(
        self, loaded: ChosenPrompts, weights: Weights, reference: Weights, step: int
    ) -> tuple[Batch, MetricsRow]:
        graded = self._play(loaded, weights, step)
        played = Groups(graded.groups, self.settings)
        logged: MetricsRow = {f"logged/{name}": value for name, value in graded.metrics.items()}
        logged |= played.figures() | {"sampling_seconds": self.sampling_seconds, "grading_seconds": graded.seconds}
        if jax.process_index() == 0:
            for sentence in self.signs.add(logged):
                emit(LogEvent(level="warning", message=sentence))

        groups = Groups(self._with_fresh_groups(loaded, graded.groups, weights, step, logged), self.settings)
        batch = self.as_batch(loaded, groups, max(group.width for group in groups.groups))
        setup = self.model.setup
        if self.settings.beta:
            start = self.start_weights or {name: weights[name] for name in self.model.frozen()}
            batch["reference"] = as_column(self.score(setup, start, batch), batch)
        if "at_first" in self.objective.extra_columns:
            batch["at_first"] = as_column(self.score(setup, weights, batch), batch)
        self.episodes = groups.episodes()
        return batch, {**logged, "sample": groups.first_group()}

    def measure(self, loaded: ChosenPrompts, weights: Weights) -> Means:
        """Give each prompt the mean of its episodes' scores. It weighs less where some of those were not rewarded."""
        means = {}
        groups = Groups(self._play(loaded, weights, 0).groups, self.settings)
        self.scored_answers += groups.scored_answers([self.set_names[index] for index in loaded.indices])
        for name, values in groups.scores().items():
            means[name] = Mean(np.nan_to_num(values).mean(1), 1 - np.isnan(values).mean(1))
        return means

    def _play(self, chosen: ChosenPrompts, weights: Weights, step: int) -> Graded:
        facts = StepFacts(self.steps_done, self.steps)
        graded = self.rewards.grade(self.sample_in_parts(chosen, weights, step), facts)
        self.close_sessions([episode for group in graded.groups for episode in group.episodes])
        return graded

    def _with_fresh_groups(
        self, loaded: ChosenPrompts, played: list[RewardedGroup], weights: Weights, step: int, logged: MetricsRow
    ) -> list[RewardedGroup]:
        """Replace groups that teach nothing by groups of other prompts that do, and add the cost to `logged`."""
        groups = list(played)
        for number in range(1, self.settings.resample + 1):
            idle = [place for place, group in enumerate(groups) if not group.has_signal(self.settings)]
            if not idle:
                break
            # A round takes as long as its longest episode, however many rows are idle. So it fills them all.
            random = np.random.RandomState([self.model.recipe.seed, step, number])
            fresh = random.choice(len(self.rows), len(groups), replace=False)
            graded = self._play(loaded._replace(indices=fresh, round=number), weights, step)
            useful = [group for group in graded.groups if group.has_signal(self.settings)]
            for place, group in zip(idle, useful, strict=False):
                groups[place] = group
            logged["sampling_seconds"] += self.sampling_seconds
            logged["grading_seconds"] += graded.seconds
        if self.settings.resample:
            logged["replaced"] = float(np.mean([new is not old for new, old in zip(groups, played, strict=True)]))
        return groups
