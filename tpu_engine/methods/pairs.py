"""The preference methods share this arithmetic. A pair is one example: its prompt once, then both answers."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from tpu_engine.methods.batches import Batch
from tpu_engine.methods.forward import by_example, run_model
from tpu_engine.methods.objective import Mean, Means
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.inputs import Branches
from tpu_engine.models.scoring.scorer import score

TIE = 1e-4  # A smaller margin is rounding, and counts as half right.


class Pair(NamedTuple):
    chosen: Array
    rejected: Array


def run_pairs(model: Decoder, batch: Batch, key: Array | None) -> tuple[Array, Array]:
    return run_model(model, batch, key, Branches(batch["branches"], 2, batch["ids"].shape[1]))


def by_answer(values: Array, batch: Batch) -> Pair:
    return Pair(*(by_example(values * (batch["branches"] == number), batch) for number in (1, 2)))


def answer_log_probs(model: Decoder, batch: Batch, key: Array | None) -> tuple[Pair, Array]:
    hidden, penalty = run_pairs(model, batch, key)
    return by_answer(score(model, hidden, batch["ids"], batch["supervised"]), batch), penalty


def answer_lengths(batch: Batch) -> Pair:
    """Return each answer's count of labels. It is at least 1, so that it can be divided by."""
    return Pair(*(jnp.maximum(count, 1) for count in by_answer(batch["supervised"], batch)))


def share_right(margin: Array) -> Array:
    return jnp.where(jnp.abs(margin) < TIE, 0.5, margin > 0)


def pair_means(batch: Batch, loss: Array, rewards: Pair, **more: Array) -> Means:
    is_pair = (by_example(batch["supervised"], batch) > 0).astype(jnp.float32)
    margin = rewards.chosen - rewards.rejected
    values = {
        "loss": loss,
        "accuracy": share_right(margin),
        "margin": margin,
        "chosen_reward": rewards.chosen,
        "rejected_reward": rewards.rejected,
    }
    return {name: Mean(value * is_pair, is_pair) for name, value in (values | more).items()}
