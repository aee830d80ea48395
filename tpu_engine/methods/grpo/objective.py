"""GRPO's clipped loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.stages import Traced

from tpu_engine.data.rows import Rows
from tpu_engine.errors import PodtuneError
from tpu_engine.generation.sequences import Sampling
from tpu_engine.hardware.sharding import constrain
from tpu_engine.methods.batches import Batch
from tpu_engine.methods.forward import by_example, run_model
from tpu_engine.methods.grpo.source import RolloutSource
from tpu_engine.methods.objective import BatchSource, Mean, Means, Objective
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.inputs import Branches
from tpu_engine.models.modules import take
from tpu_engine.models.scoring.scorer import score
from tpu_engine.models.setup import Setup, Weights
from tpu_engine.protocol.job import RunJob
from tpu_engine.recipe import Recipe
from tpu_engine.weights.sharded_model import ShardedModel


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
    iterations: int
    candidates: int
    mismatch_limit: float | None
    mismatch_masks: str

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
            iterations=grpo.iterations,
            candidates=grpo.candidates,
            mismatch_limit=grpo.mismatch_limit,
            mismatch_masks=grpo.mismatch_masks,
        )

    def log_probs(self, model: Decoder, batch: Batch, key: Array | None) -> tuple[Array, Array]:
        """Return the answers' log-probabilities as they were drawn, and the model's penalty."""
        hidden, penalty = run_model(model, batch, key, Branches(batch["branches"], self.group_size, self.max_length))
        found = score(model, hidden, batch["ids"], batch["supervised"], self.temperature, batch.get("candidates"))
        return found, penalty

    def loss(self, model: Decoder, batch: Batch, key: Array | None) -> Means:
        log_probs, penalty = self.log_probs(model, batch, key)
        labels = batch["supervised"]
        advantage = batch["advantage"]
        is_mismatched = self._mismatched(batch.get("at_first", log_probs), batch)
        gap = log_probs - batch["sampled"]
        log_ratio = jnp.where(is_mismatched, 0, gap)
        ratio = jnp.exp(self._mean_by_answer(log_ratio, batch) if self.ratio == "sequence" else log_ratio)
        gain = jnp.minimum(ratio * advantage, ratio.clip(*self.clip) * advantage)
        values = {"clipped": gain < ratio * advantage, "sampler_gap": jnp.abs(gap), "mismatched": is_mismatched}
        if self.beta:
            drift = batch["reference"] - log_probs
            values["kl"] = (jnp.expm1(drift) - drift) * jnp.exp(log_ratio)
            gain -= self.beta * values["kl"]
        gain = jnp.where(is_mismatched, 0, gain)
        tokens = by_example(labels, batch)
        answers = by_example(batch["share"], batch)
        share, weight = {
            "grpo": (batch["share"] * labels, answers),
            "dr_grpo": (labels, answers * self.completion_length),
            "dapo": (labels, tokens),
        }[self.normalisation]
        logged = {name: Mean(by_example(value * labels, batch), tokens) for name, value in values.items()}
        return {"loss": Mean(penalty * weight - by_example(gain * share, batch), weight), **logged}

    def _mismatched(self, log_probs: Array, batch: Batch) -> Array:
        """Find the tokens to leave out, from the trainer's log-probabilities before the step's first update."""
        limit = math.log(self.mismatch_limit or math.inf)
        is_far = batch["supervised"] & (jnp.abs(log_probs - batch["sampled"]) > limit)
        return self._mean_by_answer(is_far, batch) > 0 if self.mismatch_masks == "episode" else is_far

    def score_batch(self, setup: Setup, weights: Weights, batch: Batch) -> Array:
        return _reference_log_probs(setup, self, weights, batch)

    def _mean_by_answer(self, values: Array, batch: Batch) -> Array:
        """Give each token the mean over the labels of its answer."""
        add = partial(jax.ops.segment_sum, num_segments=self.group_size + 1)
        means = jax.vmap(add)(values * batch["share"] * batch["supervised"], batch["branches"])
        return take(means, batch["branches"])

    def evaluation_scores(self, means: Means) -> Means:
        """Leave out a reward that no held-out episode got."""
        if not means["reward"].weight.any():
            raise PodtuneError("every reward gave None for every held-out episode, so the model has no score")
        return {name: mean for name, mean in means.items() if mean.weight.any()}

    def batch_source(self, job: RunJob, model: ShardedModel, rows: Rows, training: bool = False) -> BatchSource:
        return RolloutSource(self, self.score_batch, job, model, rows, training)

    def sampling(self, recipe: Recipe, stop_ids: tuple[int, ...]) -> Sampling:
        return Sampling(
            max_new_tokens=self.completion_length,
            stop_ids=stop_ids,
            temperature=self.temperature,
            top_k=recipe.grpo.top_k,
            top_p=recipe.grpo.top_p,
            group=self.group_size,
            int8_cache=recipe.grpo.int8_cache,
            candidates=self.candidates,
        )

    def updates(self, recipe: Recipe) -> int:
        return self.iterations

    @property
    def trace_reference(self) -> Callable[[Setup, Weights, Batch], Traced] | None:
        if not self.beta:
            return None
        return lambda setup, weights, batch: _reference_log_probs.trace(setup, self, weights, batch)

    @property
    def extra_columns(self) -> tuple[str, ...]:
        columns: tuple[str, ...] = ("advantage", "sampled", "share")
        if self.mismatch_limit and self.iterations > 1:
            columns += ("at_first",)
        return (*columns, "reference") if self.beta else columns

    @property
    def list_columns(self) -> dict[str, int]:
        return {"candidates": self.candidates} if self.candidates else {}


@partial(jax.jit, static_argnums=(0, 1))
def _reference_log_probs(setup: Setup, objective: GrpoObjective, weights: Weights, batch: Batch) -> Array:
    def of_one_pass(part: Batch) -> Array:
        log_probs, _ = objective.log_probs(Decoder(setup, weights), part, None)
        return log_probs

    return constrain(jax.lax.map(of_one_pass, batch), setup.mesh, None, "batch", "length")
