"""DPO's loss, in each of its variants."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.nn import relu, sigmoid, softplus
from jax.stages import Traced

from tpu_engine.data.rows import Rows
from tpu_engine.methods.batches import Batch
from tpu_engine.methods.dpo.settings import Dpo
from tpu_engine.methods.objective import BatchSource, Means, Objective
from tpu_engine.methods.pairs import Pair, answer_lengths, answer_log_probs, pair_means
from tpu_engine.methods.reference import FixedReference, SyncedReference, score_examples
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.setup import Setup, Weights
from tpu_engine.protocol.job import RunJob
from tpu_engine.weights.sharded_model import ShardedModel

DISCOPOP_TEMPERATURE = 0.05
EXO_SMOOTHING = 1e-3  # Its target needs some mass on the rejected answer.


@dataclass(frozen=True)
class DpoObjective(Objective):
    settings: Dpo

    def loss(self, model: Decoder, batch: Batch, key: Array | None) -> Means:
        policy, penalty = answer_log_probs(model, batch, key)
        rewards = Pair(
            chosen=self.settings.beta * (policy.chosen - batch["reference_chosen"]),
            rejected=self.settings.beta * (policy.rejected - batch["reference_rejected"]),
        )
        return pair_means(batch, pair_loss(self.settings, rewards, answer_lengths(batch)) + penalty, rewards)

    def batch_source(self, job: RunJob, model: ShardedModel, rows: Rows, training: bool = False) -> BatchSource:
        if training and self.sync_reference_every:
            return SyncedReference(self, model, rows, _log_probs)
        return FixedReference(self, job, model, rows, _log_probs, self.settings.reference)

    def precompute(self, job: RunJob, model: ShardedModel, rows: Rows) -> None:
        self.batch_source(job, model, rows)

    @property
    def trace_reference(self) -> Callable[[Setup, Weights, Batch], Traced]:
        return partial(score_examples.trace, _log_probs)

    @property
    def extra_columns(self) -> tuple[str, ...]:
        return ("reference_chosen", "reference_rejected")

    @property
    def sync_reference_every(self) -> int | None:
        return self.settings.reference_sync_every


def _log_probs(model: Decoder, batch: Batch) -> Pair:
    log_probs, _ = answer_log_probs(model, batch, None)
    return log_probs


def pair_loss(settings: Dpo, rewards: Pair, lengths: Pair) -> Array:
    """Compute each pair's loss. A reward is beta times an answer's log-probability less the reference's."""
    good, bad = rewards
    beta = settings.beta
    noise = settings.label_smoothing
    gap = good - bad
    match settings.loss:  # softplus(-x) is -log sigmoid(x).
        case "sigmoid":
            return (1 - noise) * softplus(-gap) + noise * softplus(gap)
        case "robust":
            return ((1 - noise) * softplus(-gap) - noise * softplus(gap)) / (1 - 2 * noise)
        case "hinge":
            return relu(1 - gap)
        case "ipo":
            return jnp.square((good / lengths.chosen - bad / lengths.rejected - 0.5) / beta)
        case "exo_pair":
            noise = noise or EXO_SMOOTHING
            sides = ((gap, 1 - noise), (-gap, noise))
            return -jnp.stack([sigmoid(x) * (softplus(-x) + math.log(target)) for x, target in sides]).sum(0)
        case "nca_pair":
            return softplus(-good) + (softplus(good) + softplus(bad)) / 2
        case "bco_pair":
            return softplus(-good) + softplus(bad)
        case "sppo_hard":
            return (jnp.square(good - 0.5) + jnp.square(bad + 0.5)) / beta**2
        case "apo_zero":
            return sigmoid(-good) + sigmoid(bad)
        case "apo_down":
            return sigmoid(good) + sigmoid(-gap)
        case "discopop":
            mix = gap / DISCOPOP_TEMPERATURE
            return sigmoid(-mix) * softplus(-gap) + jnp.exp(-gap - softplus(-mix))
