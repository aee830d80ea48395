"""GRPO's clipped loss, and the batches of sampled answers that it trains on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.stages import Traced

from tpu_engine.data.rows import Rows
from tpu_engine.generation.sequences import Sampling
from tpu_engine.hardware.sharding import constrain
from tpu_engine.methods.batches import Batch, as_column
from tpu_engine.methods.forward import by_example, run_model
from tpu_engine.methods.grpo.rewards import RepliedGroup, Rewards
from tpu_engine.methods.grpo.rollouts import Groups
from tpu_engine.methods.grpo.warning_signs import WarningSigns
from tpu_engine.methods.objective import BatchSource, Mean, Means, Objective
from tpu_engine.methods.registry import method_of
from tpu_engine.methods.sampling_source import AnsweredPrompt, ChosenPrompts, SamplingSource
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.inputs import Branches
from tpu_engine.models.modules import take
from tpu_engine.models.scoring.scorer import score
from tpu_engine.models.setup import Setup, Weights
from tpu_engine.protocol.events import LogEvent, emit
from tpu_engine.protocol.job import RunJob
from tpu_engine.recipe import Recipe
from tpu_engine.storage.runs import MetricsRow, read_metrics
from tpu_engine.weights.sharded_model import ShardedModel, chat_format_of


@dataclass(frozen=True)
class GrpoObjective(Objective):
    group_size: int
    max_length: int
    completion_length: int
    temperature: float
    normalisation: str
    ratio: str
    beta: float
    clip: tuple[float, float]

    @classmethod
    def of(cls, recipe: Recipe) -> "GrpoObjective":
        grpo = recipe.grpo
        return cls(
            group_size=grpo.group_size,
            max_length=recipe.data.max_length,
            completion_length=recipe.data.completion_length,
            temperature=grpo.temperature,
            normalisation=grpo.loss,
            ratio=grpo.ratio,
            beta=grpo.beta,
            clip=(1 - grpo.epsilon, 1 + (grpo.epsilon_high or grpo.epsilon)),
        )

    def log_probs(self, model: Decoder, batch: Batch, key: Array | None) -> tuple[Array, Array]:
        """Return the answers' log-probabilities at the temperature that drew them, and the model's penalty."""
        hidden, penalty = run_model(model, batch, key, Branches(batch["branches"], self.group_size, self.max_length))
        return score(model, hidden, batch["ids"], batch["supervised"], self.temperature), penalty

    def loss(self, model: Decoder, batch: Batch, key: Array | None) -> Means:
        log_probs, penalty = self.log_probs(model, batch, key)
        labels = batch["supervised"]
        advantage = batch["advantage"]
        log_ratio = log_probs - batch["sampled"]
        ratio = jnp.exp(self._mean_by_answer(log_ratio, batch) if self.ratio == "sequence" else log_ratio)
        gain = jnp.minimum(ratio * advantage, ratio.clip(*self.clip) * advantage)
        values = {"clipped": gain < ratio * advantage, "sampler_gap": jnp.abs(log_ratio)}
        if self.beta:
            drift = batch["reference"] - log_probs
            values["kl"] = (jnp.expm1(drift) - drift) * jnp.exp(log_ratio)
            gain -= self.beta * values["kl"]
        tokens = by_example(labels, batch)
        answers = by_example(batch["share"], batch)
        share, weight = {
            "grpo": (batch["share"] * labels, answers),
            "dr_grpo": (labels, answers * self.completion_length),
            "dapo": (labels, tokens),
        }[self.normalisation]
        logged = {name: Mean(by_example(value * labels, batch), tokens) for name, value in values.items()}
        return {"loss": Mean(penalty * weight - by_example(gain * share, batch), weight), **logged}

    def _mean_by_answer(self, values: Array, batch: Batch) -> Array:
        """Give each token the mean over the labels of its answer."""
        add = partial(jax.ops.segment_sum, num_segments=self.group_size + 1)
        means = jax.vmap(add)(values * batch["share"] * batch["supervised"], batch["branches"])
        return take(means, batch["branches"])

    def batch_source(self, job: RunJob, model: ShardedModel, rows: Rows, training: bool = False) -> BatchSource:
        return RolloutSource(self, job, model, rows, training)

    def sampling(self, recipe: Recipe, stop_ids: tuple[int, ...]) -> Sampling:
        return Sampling(
            max_new_tokens=self.completion_length,
            stop_ids=stop_ids,
            temperature=self.temperature,
            top_k=recipe.grpo.top_k,
            top_p=recipe.grpo.top_p,
            group=self.group_size,
            int8_cache=recipe.grpo.int8_cache,
        )

    def updates(self, recipe: Recipe) -> int:
        return recipe.grpo.iterations

    @property
    def trace_reference(self) -> Callable[[Setup, Weights, Batch], Traced] | None:
        if not self.beta:
            return None
        return lambda setup, weights, batch: _reference_log_probs.trace(setup, self, weights, batch)

    @property
    def extra_columns(self) -> tuple[str, ...]:
        columns = ("advantage", "sampled", "share")
        return (*columns, "reference") if self.beta else columns


class RolloutSource(SamplingSource):
    """Samples a group of answers for each prompt of a step, and rewards them."""

    objective: GrpoObjective

    def __init__(self, objective: GrpoObjective, job: RunJob, model: ShardedModel, rows: Rows, training: bool) -> None:
        self.chat = chat_format_of(job.converted, job.recipe)
        super().__init__(objective, model, rows, list(self.chat.stop_ids))
        self.rewards = Rewards(job, model)
        self.grading_seconds = 0.0  # The latest answers' rewards took this long.
        self.updates = objective.updates(model.recipe)
        self.signs = WarningSigns(read_metrics(job.run_dir) if training else [])
        self.start_weights = None
        if training and method_of(model.recipe).keeps_start_model(model.recipe):
            _, self.start_weights = model.start_model(job.converted)

    def complete(
        self, loaded: ChosenPrompts, weights: Weights, reference: Weights, step: int
    ) -> tuple[Batch, MetricsRow]:
        groups = self._groups(loaded, weights, step)
        batch = self.as_batch(loaded, groups, groups.width)
        if self.objective.beta:
            start = self.start_weights or {name: weights[name] for name in self.model.frozen()}
            batch["reference"] = as_column(_reference_log_probs(self.model.setup, self.objective, start, batch), batch)
        logged: MetricsRow = {name: float(values.mean()) for name, values in groups.scores().items()}
        logged["truncated"] = float(groups.is_truncated.mean())
        logged["no_signal"] = groups.share_without_signal()
        if jax.process_index() == 0:
            for sentence in self.signs.add(logged):
                emit(LogEvent(level="warning", message=sentence))
        self.episodes = groups.episodes()
        logged |= {"sampling_seconds": self.sampling_seconds, "grading_seconds": self.grading_seconds}
        return batch, {**logged, "sample": groups.first_group()}

    def measure(self, loaded: ChosenPrompts, weights: Weights) -> Means:
        groups = self._groups(loaded, weights, 0)
        return {name: Mean(values.mean(1), np.ones(len(values))) for name, values in groups.scores().items()}

    def _groups(self, chosen: ChosenPrompts, weights: Weights, step: int) -> Groups:
        settings = self.model.recipe.grpo

        def read(answered: AnsweredPrompt) -> RepliedGroup:
            replies = [self.chat.read(answered.prompt, answer.ids) for answer in answered.answers]
            return RepliedGroup(answered, self.rows.note(chosen.indices[answered.place]), replies)

        parts = (list(map(read, part)) for part in self.sample_in_parts(chosen, weights, step))
        graded = self.rewards.grade(parts, (len(chosen.indices), settings.group_size))
        self.grading_seconds = graded.seconds
        weights_of_rewards = [source.weight for source in settings.rewards]
        return Groups(
            answered=[group.answered for group in graded.groups],
            notes=[group.note for group in graded.groups],
            replies=[reply for group in graded.groups for reply in group.replies],
            rewards=graded.rewards,
            total=np.tensordot(weights_of_rewards, list(graded.rewards.values()), axes=1),
            settings=settings,
        )


@partial(jax.jit, static_argnums=(0, 1))
def _reference_log_probs(setup: Setup, objective: GrpoObjective, weights: Weights, batch: Batch) -> Array:
    def of_one_pass(part: Batch) -> Array:
        log_probs, _ = objective.log_probs(Decoder(setup, weights), part, None)
        return log_probs

    return constrain(jax.lax.map(of_one_pass, batch), setup.mesh, None, "batch", "length")
