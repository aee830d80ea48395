"""Scoring a model on prepared rows, and asking it for answers."""

import math
from functools import partial
from typing import Any

import jax
import numpy as np

from tpu_engine.data.rows import Rows
from tpu_engine.data.tokenizer import encode_prompt, stop_ids
from tpu_engine.errors import PodtuneError
from tpu_engine.model import Model
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.layers import Setup, Weights
from tpu_engine.objectives.base import Batch, Loss, Objective
from tpu_engine.sampler import Sampling, generate
from tpu_engine.training import batches


def evaluate(
    model: Model, objective: Objective, weights: Weights, rows: Rows, most: int | None = None
) -> dict[str, float]:
    """Each row counts once, on any mesh. `most` takes that many rows, spread evenly."""
    count, width = batches.batch_shape(rows, model.recipe.train, model.setup)
    indices = np.arange(0, len(rows), math.ceil(len(rows) / most) if most else 1)
    parts = np.split(indices, range(count, len(indices), count))
    loaded = batches.prefetched(lambda part: batches.load_batch(rows, part, (1, count, width), model.setup), parts)
    losses = [jax.device_get(_loss(model.setup, objective, weights, batch)) for batch in loaded]
    total, weight, metrics = jax.tree.map(lambda *values: math.fsum(values), *losses)
    if not math.isfinite(total):
        raise PodtuneError("the model's loss on the evaluation rows is not finite")
    return objective.summarise({name: value / weight for name, value in {"loss": total, **metrics}.items()})


@partial(jax.jit, static_argnums=(0, 1))
def _loss(setup: Setup, objective: Objective, weights: Weights, batch: Batch) -> Loss:
    return objective.loss(Decoder(setup, weights), jax.tree.map(lambda x: x[0], batch), None)


def answers(model: Model, weights: Weights, tokenizer: Any) -> list[str]:
    """Greedy answers to `evaluate.prompts`."""
    settings = model.recipe.evaluate
    prompts = [encode_prompt(tokenizer, model.recipe.data, prompt) for prompt in settings.prompts]
    sampling = Sampling(settings.max_new_tokens, tuple(stop_ids(tokenizer)))
    completions = generate(model.setup, weights, prompts, sampling)
    return [tokenizer.decode(completion.ids, skip_special_tokens=True) for completion in completions]
