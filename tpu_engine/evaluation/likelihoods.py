"""This is the compiled part of a task that compares endings. It needs no harness, so a plan can always compile it."""

import math
from functools import partial

import jax
from jax import Array

from tpu_engine.hardware.sharding import constrain, shards
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.inputs import Tokens
from tpu_engine.models.scoring.scorer import score
from tpu_engine.models.setup import Setup, Weights

LEAST_ROWS = 8


def endings_at_once(setup: Setup) -> int:
    return math.lcm(LEAST_ROWS, shards(setup.mesh, "batch"))


@partial(jax.jit, static_argnums=0)
def likelihoods(setup: Setup, weights: Weights, ids: Array, segments: Array, labels: Array) -> tuple[Array, Array]:
    """Return each row's log-probability of its labels, and whether greedy decoding gives them."""
    model = Decoder(setup, weights)
    hidden = model(Tokens(ids, segments.cumsum(1) - 1, segments))
    # Near temperature 0, only the likeliest token keeps a probability above a half.
    greedy = (score(model, hidden, ids, labels, 1e-6) > -math.log(2)).all(1)
    return constrain(score(model, hidden, ids, labels).sum(1), setup.mesh), constrain(greedy, setup.mesh)
