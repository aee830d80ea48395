"""A Bradley-Terry reward model."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from tpu_engine.methods.batches import Batch
from tpu_engine.methods.objective import Means, Objective, by_example
from tpu_engine.methods.pairs import by_answer, pair_means, run_pairs
from tpu_engine.models.decoder import Decoder
from tpu_engine.recipe import method_sections


@dataclass(frozen=True)
class Reward(Objective):
    settings: method_sections.Reward

    def loss(self, model: Decoder, batch: Batch, key: Array | None) -> Means:
        hidden, penalty = run_pairs(model, batch, key)
        # By the layout, not by looking for EOS, which ends the earlier turns too.
        is_last = jnp.diff(batch["segments"] * 3 + batch["branches"], axis=1, append=-1) != 0
        good, bad = rewards = by_answer(model.head(hidden)[..., 0] * is_last, batch)
        margin = self.settings.margin + by_example(batch["margin"], batch)
        loss = jax.nn.softplus(bad - good + margin) + self.settings.center * jnp.square(good + bad)
        return pair_means(batch, loss + penalty, rewards)

    @property
    def extra_columns(self) -> tuple[str, ...]:
        return ("margin",)
