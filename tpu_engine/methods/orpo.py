"""Odds-ratio preference optimisation: SFT on the chosen answer, plus a push on its odds. It needs no reference."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from tpu_engine.methods.batches import Batch
from tpu_engine.methods.objective import Mean, Means, Objective, by_example
from tpu_engine.methods.pairs import Pair, answer_lengths, by_answer, pair_means, run_pairs
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.scorer import score
from tpu_engine.recipe import method_sections


@dataclass(frozen=True)
class Orpo(Objective):
    settings: method_sections.Orpo

    def balance(self, batch: Batch) -> Batch:
        """One term is a mean over tokens and the other over pairs. This turns the first into the second's unit."""
        share = batch["segments"].max(-1).sum() / jnp.maximum(self._imitated(batch).sum(), 1)
        return batch | {"pairs_a_token": jnp.broadcast_to(share, batch["ids"].shape[:1])}

    def loss(self, model: Decoder, batch: Batch, key: Array | None) -> Means:
        hidden, penalty = run_pairs(model, batch, key)
        imitated = self._imitated(batch)
        log_probs = score(model, hidden, batch["ids"], batch["supervised"] | imitated)
        sums, lengths = by_answer(log_probs * batch["supervised"], batch), answer_lengths(batch)
        means = Pair(sums.chosen / lengths.chosen, sums.rejected / lengths.rejected)
        odds = jax.nn.softplus(log_odds(means.rejected) - log_odds(means.chosen))
        nll, beta = -by_example(log_probs * imitated, batch), self.settings.beta
        loss = nll * batch["pairs_a_token"] + beta * odds + penalty
        # Accuracy and margin compare mean log-probabilities; beta would only scale them.
        return pair_means(batch, loss, means, odds_loss=odds) | {"nll": Mean(nll, by_example(imitated, batch))}

    def settle(self, means: Means) -> Means:
        """Balanced over all the rows, so that the batch size does not change the score."""
        (nll, tokens), (odds, pairs) = means["nll"], means["odds_loss"]
        return means | {"loss": Mean(nll * pairs.sum() / tokens.sum() + self.settings.beta * odds, pairs)}

    def _imitated(self, batch: Batch) -> Array:
        if self.settings.nll_on_prompt:
            return (batch["branches"] < 2) & (batch["positions"] > 0)
        return (batch["branches"] == 1) & batch["supervised"]


def log_odds(log_prob: Array) -> Array:
    """Finite, and with a finite gradient, even for a certain answer."""
    return log_prob - jnp.log(-jnp.expm1(jnp.minimum(log_prob, -1e-6)))
