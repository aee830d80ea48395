"""The loss of supervised fine-tuning is the mean negative log-likelihood of the supervised tokens."""

from dataclasses import dataclass

from jax import Array

from tpu_engine.methods.batches import Batch
from tpu_engine.methods.forward import by_example, example_log_probs
from tpu_engine.methods.objective import Mean, Means, Objective
from tpu_engine.models.decoder import Decoder


@dataclass(frozen=True)
class SftObjective(Objective):
    def loss(self, model: Decoder, batch: Batch, key: Array | None) -> Means:
        log_probs, penalty = example_log_probs(model, batch, key)
        count = by_example(batch["supervised"], batch)
        return {"loss": Mean(penalty * count - log_probs, count)}

    def evaluation_scores(self, means: Means) -> Means:
        return means | {"perplexity": means["loss"]}  # `intervals` takes the exponential of this one.
