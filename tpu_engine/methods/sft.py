"""Supervised fine-tuning: negative log-likelihood of the supervised tokens."""

from dataclasses import dataclass

from jax import Array

from tpu_engine.methods.batches import Batch
from tpu_engine.methods.objective import Mean, Means, Objective, by_example, run
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.scorer import score


@dataclass(frozen=True)
class Sft(Objective):
    def loss(self, model: Decoder, batch: Batch, key: Array | None) -> Means:
        hidden, penalty = run(model, batch, key)
        log_probs = by_example(score(model, hidden, batch["ids"], batch["supervised"]), batch)
        count = by_example(batch["supervised"], batch)
        return {"loss": Mean(penalty * count - log_probs, count)}

    def settle(self, means: Means) -> Means:
        return means | {"perplexity": means["loss"]}  # `intervals` takes the exponential of this one.
