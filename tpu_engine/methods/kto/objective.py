"""KTO's loss, with its estimate of the KL from mismatched answers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import sigmoid
from jax.stages import Traced

from tpu_engine.data.rows import Rows
from tpu_engine.methods.batches import Batch
from tpu_engine.methods.forward import by_example, example_log_probs
from tpu_engine.methods.kto.settings import Kto
from tpu_engine.methods.objective import BatchSource, Mean, Means, Objective
from tpu_engine.methods.pairs import share_right
from tpu_engine.methods.reference import FixedReference, score_examples
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.setup import Setup, Weights
from tpu_engine.protocol.job import RunJob
from tpu_engine.weights.sharded_model import ShardedModel


@dataclass(frozen=True)
class KtoObjective(Objective):
    settings: Kto

    def with_step_columns(self, model: Decoder, batch: Batch) -> Batch:
        """The KL estimate is over all the step's mismatched answers, in a pass of its own with no gradient."""
        log_ratios = jax.lax.map(partial(_mismatched_log_probs, model), batch) - batch["reference_mismatched"]
        kl = jnp.maximum(log_ratios.sum() / batch["segments"].max(-1).sum(), 0)
        return batch | {"mismatched_log_ratio": log_ratios, "kl": jnp.broadcast_to(kl, batch["ids"].shape[:1])}

    def loss(self, model: Decoder, batch: Batch, key: Array | None) -> Means:
        log_probs, penalty = example_log_probs(model, batch, key)
        rewards = self.settings.beta * (log_probs - batch["reference"])
        is_example = (by_example(batch["supervised"], batch) > 0).astype(np.float32)
        is_good = (by_example(batch["desirable"], batch) > 0).astype(np.float32)
        is_bad = is_example - is_good
        return {
            **self._against_kl(rewards, is_good, is_bad, batch["kl"], penalty),
            "desirable_reward": Mean(rewards * is_good, is_good),
            "undesirable_reward": Mean(rewards * is_bad, is_bad),
            "kl": Mean(batch["mismatched_log_ratio"], is_example),
        }

    def evaluation_scores(self, means: Means) -> Means:
        """The KL is estimated over all the rows, so that the batch size does not change the scores."""
        good_rewards, is_good = means["desirable_reward"]
        bad_rewards, is_bad = means["undesirable_reward"]
        kl = max(means["kl"].total.mean(), 0)
        against_kl = self._against_kl(good_rewards + bad_rewards, is_good, is_bad, kl, penalty=0.0)
        scores = {name: Mean(np.asarray(total, np.float64), weight) for name, (total, weight) in against_kl.items()}
        scores["kl"] = means["kl"]
        # These are means over every example, so that no resample for an interval lacks a class.
        everywhere = np.ones(len(is_good))
        if is_good.any():
            scores["desirable_reward"] = Mean(good_rewards / is_good.mean(), everywhere)
        if is_bad.any():
            scores["undesirable_reward"] = Mean(bad_rewards / is_bad.mean(), everywhere)
        if is_good.any() and is_bad.any():
            scores["margin"] = Mean(scores["desirable_reward"].total - scores["undesirable_reward"].total, everywhere)
        return scores

    def batch_source(self, job: RunJob, model: ShardedModel, rows: Rows, training: bool = False) -> BatchSource:
        return FixedReference(self, job, model, rows, _both_log_probs, source=None)

    def precompute(self, job: RunJob, model: ShardedModel, rows: Rows) -> None:
        self.batch_source(job, model, rows)

    @property
    def trace_reference(self) -> Callable[[Setup, Weights, Batch], Traced]:
        return partial(score_examples.trace, _both_log_probs)

    @property
    def extra_columns(self) -> tuple[str, ...]:
        return ("reference", "reference_mismatched")

    def _against_kl(
        self, rewards: Array, is_good: Array, is_bad: Array, kl: Array | float, penalty: Array | float
    ) -> Means:
        """Return the loss, and the share of answers that lie on their own side of the reference point."""
        settings = self.settings
        is_example = is_good + is_bad
        gain = (rewards - settings.beta * kl) * (is_good - is_bad)
        good_weight, bad_weight = settings.weights
        weight = good_weight * is_good + bad_weight * is_bad
        return {
            "loss": Mean(weight * sigmoid(-gain) + penalty * is_example, is_example),
            "accuracy": Mean(share_right(gain) * is_example, is_example),
        }


def _mismatched_log_probs(model: Decoder, batch: Batch) -> Array:
    mismatched = batch | {"ids": batch["mismatched_ids"], "supervised": batch["mismatched_supervised"]}
    log_probs, _ = example_log_probs(model, mismatched, None)
    return log_probs


def _both_log_probs(model: Decoder, batch: Batch) -> tuple[Array, Array]:
    log_probs, _ = example_log_probs(model, batch, None)
    return log_probs, _mismatched_log_probs(model, batch)
