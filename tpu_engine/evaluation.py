"""Scoring a model on prepared rows, and asking it for answers."""

import math
from typing import Any

import jax
import numpy as np

from tpu_engine.data.tokenizer import encode_prompt, stop_ids
from tpu_engine.errors import PodtuneError
from tpu_engine.model import Model
from tpu_engine.models.layers import Weights
from tpu_engine.objectives.base import Feed, Means
from tpu_engine.sampler import Sampling, generate
from tpu_engine.training.batches import prefetched


def measure(feed: Feed, weights: Weights, most: int | None = None) -> Means:
    """Each example's sums, once each on any mesh, in the rows' order. `most` takes that many rows, spread evenly."""
    indices = np.arange(0, len(feed.rows), math.ceil(len(feed.rows) / most) if most else 1)
    parts = np.split(indices, range(feed.shape[0], len(indices), feed.shape[0]))
    found = [feed.measure(loaded, weights) for loaded in prefetched(feed.load, parts)]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays, dtype=np.float64), *found)


def evaluate(feed: Feed, weights: Weights, most: int | None = None) -> dict[str, float]:
    means = {name: float(mean.total.sum() / mean.weight.sum()) for name, mean in measure(feed, weights, most).items()}
    if not all(map(math.isfinite, means.values())):
        raise PodtuneError(f"the model's scores on the evaluation rows are not finite: {means}")
    return feed.objective.summarise(means)


def answers(model: Model, weights: Weights, tokenizer: Any) -> list[str]:
    """Greedy answers to `evaluate.prompts`."""
    settings = model.recipe.evaluate
    prompts = [encode_prompt(tokenizer, model.recipe.data, prompt) for prompt in settings.prompts]
    sampling = Sampling(settings.max_new_tokens, tuple(stop_ids(tokenizer)))
    completions = generate(model.setup, weights, prompts, sampling)
    return [tokenizer.decode(completion.ids, skip_special_tokens=True) for completion in completions]
