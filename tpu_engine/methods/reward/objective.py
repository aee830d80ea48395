"""The Bradley-Terry loss, on the scores at the ends of a pair's two answers."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.nn import softplus

from tpu_engine.methods.batches import Batch
from tpu_engine.methods.forward import by_example
from tpu_engine.methods.objective import Means, Objective
from tpu_engine.methods.pairs import by_answer, pair_means, run_pairs
from tpu_engine.methods.reward.settings import Reward
from tpu_engine.models.decoder import Decoder


@dataclass(frozen=True)
class RewardObjective(Objective):
    settings: Reward

    def loss(self, model: Decoder, batch: Batch, key: Array | None) -> Means:
        hidden, penalty = run_pairs(model, batch, key)
        # An answer ends where its branch does. Looking for EOS would also find the ends of the earlier turns.
        is_last = jnp.diff(batch["segments"] * 3 + batch["branches"], axis=1, append=-1) != 0
        rewards = by_answer(model.head(hidden)[..., 0] * is_last, batch)
        good, bad = rewards
        margin = self.settings.margin + by_example(batch["margin"], batch)
        loss = softplus(bad - good + margin) + self.settings.center * jnp.square(good + bad)
        return pair_means(batch, loss + penalty, rewards)
