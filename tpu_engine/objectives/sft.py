"""Supervised fine-tuning: negative log-likelihood of the supervised tokens."""

import math
from dataclasses import dataclass

from jax import Array

from tpu_engine.models.decoder import Decoder
from tpu_engine.objectives.base import Batch, Loss, Objective, tokens_of
from tpu_engine.scorer import score


@dataclass(frozen=True)
class Sft(Objective):
    def loss(self, model: Decoder, batch: Batch, key: Array | None) -> Loss:
        log_probs = score(model, model(tokens_of(batch), key), batch["ids"], batch["supervised"])
        return Loss(-log_probs.sum(), batch["supervised"].sum(), {})

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        return {**means, "perplexity": math.exp(min(means["loss"], 700))}
