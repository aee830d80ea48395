"""ORPO's loss adds an odds-ratio term to the chosen answer's negative log-likelihood."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.nn import softplus

from tpu_engine.methods.batches import Batch
from tpu_engine.methods.forward import by_example
from tpu_engine.methods.objective import Mean, Means, Objective
from tpu_engine.methods.orpo.settings import Orpo
from tpu_engine.methods.pairs import Pair, answer_lengths, by_answer, pair_means, run_pairs
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.scoring.scorer import score


@dataclass(frozen=True)
class OrpoObjective(Objective):
    settings: Orpo

    def with_step_columns(self, model: Decoder, batch: Batch) -> Batch:
        """One term is a mean over tokens and the other over pairs. This turns the first into the second's unit."""
        share = batch["segments"].max(-1).sum() / jnp.maximum(self._imitated(batch).sum(), 1)
        return batch | {"pairs_a_token": jnp.broadcast_to(share, batch["ids"].shape[:1])}

    def loss(self, model: Decoder, batch: Batch, key: Array | None) -> Means:
        hidden, penalty = run_pairs(model, batch, key)
        imitated = self._imitated(batch)
        log_probs = score(model, hidden, batch["ids"], batch["supervised"] | imitated)
        sums = by_answer(log_probs * batch["supervised"], batch)
        lengths = answer_lengths(batch)
        means = Pair(sums.chosen / lengths.chosen, sums.rejected / lengths.rejected)
        odds = softplus(log_odds(means.rejected) - log_odds(means.chosen))
        nll = -by_example(log_probs * imitated, batch)
        loss = nll * batch["pairs_a_token"] + self.settings.beta * odds + penalty
        # Accuracy and margin compare mean log-probabilities; beta would only scale them.
        return pair_means(batch, loss, means, odds_loss=odds) | {"nll": Mean(nll, by_example(imitated, batch))}

    def evaluation_scores(self, means: Means) -> Means:
        """The loss is balanced over all the rows, so that the batch size does not change it."""
        nll, tokens = means["nll"]
        odds, pairs = means["odds_loss"]
        return means | {"loss": Mean(nll * pairs.sum() / tokens.sum() + self.settings.beta * odds, pairs)}

    def _imitated(self, batch: Batch) -> Array:
        if self.settings.nll_on_prompt:
            return (batch["branches"] < 2) & (batch["positions"] > 0)
        return (batch["branches"] == 1) & batch["supervised"]


def log_odds(log_prob: Array) -> Array:
    """Compute log(p / (1 - p)). It is finite, and has a finite gradient, even for a certain answer."""
    return log_prob - jnp.log(-jnp.expm1(jnp.minimum(log_prob, -1e-6)))
