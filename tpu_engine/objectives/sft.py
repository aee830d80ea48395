"""Supervised fine-tuning: negative log-likelihood of the supervised tokens."""

import math
from dataclasses import dataclass

from jax import Array

from tpu_engine.models.decoder import Decoder
from tpu_engine.objectives.base import Batch, Loss, Objective, run
from tpu_engine.scorer import score


@dataclass(frozen=True)
class Sft(Objective):
    def loss(self, model: Decoder, batch: Batch, key: Array | None) -> Loss:
        hidden, penalty = run(model, batch, key)
        log_probs, count = score(model, hidden, batch["ids"], batch["supervised"]), batch["supervised"].sum()
        return Loss(penalty * count - log_probs.sum(), count, {})

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        return {**means, "perplexity": math.exp(min(means["loss"], 700))}
