"""Every loss starts by running the model on a batch, and summing by example."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from tpu_engine.methods.batches import Batch
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.inputs import Branches, Images, Tokens
from tpu_engine.models.scoring.scorer import score


def run_model(model: Decoder, batch: Batch, key: Array | None, branches: Branches | None = None) -> tuple[Array, Array]:
    """Return the hidden states, and the model's own penalty for each example.

    An objective adds it for each unit of weight.
    """
    sides = (batch["source_at"], batch["target_at"]) if "source_at" in batch else None
    tokens = Tokens(batch["ids"], batch["positions"], batch["segments"], branches, images_in(batch), sides)
    if key is None or not model.setup.arch.has_penalty:  # Evaluation has no penalty.
        return model(tokens, key), jnp.zeros(())
    hidden, penalties = model.with_penalty(tokens, key)
    labels = batch["supervised"]
    return hidden, by_example(penalties * labels, batch) / jnp.maximum(by_example(labels, batch), 1)


def images_in(batch: Batch) -> Images | None:
    return Images(*(batch[name] for name in Images._fields)) if "patches" in batch else None


def example_log_probs(model: Decoder, batch: Batch, key: Array | None) -> tuple[Array, Array]:
    """Return each example's sum of its labels' log-probabilities, and `run_model`'s penalty."""
    hidden, penalty = run_model(model, batch, key)
    return by_example(score(model, hidden, batch["ids"], batch["supervised"]), batch), penalty


def by_example(values: Array, batch: Batch) -> Array:
    """Sum [rows, length] values by example. A row's first example gets index 0, its second index 1, and so on."""
    add = partial(jax.ops.segment_sum, num_segments=values.shape[1])  # Padding becomes -1, which is dropped.
    return jax.vmap(add)(values.astype(jnp.float32), batch["segments"] - 1)
