"""Direct preference optimisation, and the losses that vary it."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import relu, sigmoid, softplus

from tpu_engine.data.rows import Rows
from tpu_engine.methods.batches import Batch
from tpu_engine.methods.objective import Feed, Means, Objective
from tpu_engine.methods.pairs import Pair, answer_lengths, answer_log_probs, pair_means
from tpu_engine.methods.reference import COLUMNS, fixed_scores, score_pairs
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.setup import Weights
from tpu_engine.protocol.job import Job
from tpu_engine.recipe import method_sections
from tpu_engine.weights.sharded_model import ShardedModel

DISCOPOP_TEMPERATURE = 0.05
EXO_SMOOTHING = 1e-3  # Its target needs some mass on the rejected answer.


@dataclass(frozen=True)
class Dpo(Objective):
    settings: method_sections.Dpo

    def loss(self, model: Decoder, batch: Batch, key: Array | None) -> Means:
        policy, penalty = answer_log_probs(model, batch, key)
        rewards = Pair(*(self.settings.beta * (own - batch[name]) for own, name in zip(policy, COLUMNS, strict=True)))
        return pair_means(batch, pair_loss(self.settings, rewards, answer_lengths(batch)) + penalty, rewards)

    def feed(self, job: Job, model: ShardedModel, rows: Rows, training: bool = False) -> Feed:
        return Following(self, model, rows) if training and self.follow_every else Fixed(self, job, model, rows)

    @property
    def extra_columns(self) -> tuple[str, ...]:
        return COLUMNS

    @property
    def follow_every(self) -> int | None:
        return self.settings.reference_sync_every


def pair_loss(settings: method_sections.Dpo, rewards: Pair, lengths: Pair) -> Array:
    """A reward is beta times an answer's log-probability less the reference's. softplus(-x) is -log sigmoid(x)."""
    (good, bad), beta, noise = rewards, settings.beta, settings.label_smoothing
    gap = good - bad
    match settings.loss:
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


class Fixed(Feed):
    """The reference scored every pair before training, and takes no memory now."""

    def __init__(self, objective: Dpo, job: Job, model: ShardedModel, rows: Rows) -> None:
        super().__init__(objective, model, rows)
        self.scores = fixed_scores(job, self)

    def take(self, indices: np.ndarray, width: int) -> dict[str, np.ndarray]:
        scores = np.zeros((2, len(indices), width), np.float32)
        scores[..., : self.scores.shape[-1]] = self.scores[:, indices] * (indices >= 0)[:, None]
        return super().take(indices, width) | dict(zip(COLUMNS, scores, strict=True))


class Following(Feed):
    def complete(self, loaded: Any, weights: Weights, reference: Weights, step: int) -> tuple[Batch, dict[str, Any]]:
        return loaded | dict(zip(COLUMNS, score_pairs(self.model.setup, weights | reference, loaded), strict=True)), {}
