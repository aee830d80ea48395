"""What a model gives with no cache, to check the engine against."""

import jax
import numpy as np

from tpu_engine.models.decoder import Decoder
from tpu_engine.models.inputs import Tokens


def log_probs_after(setup, weights, ids):
    """Return the log-probabilities of the token after each of these."""

    @jax.jit
    def run(weights, ids):
        model = Decoder(setup, weights)
        hidden = model(Tokens(ids, np.arange(ids.size)[None], np.ones(ids.shape, int)))
        return jax.nn.log_softmax(model.head(hidden))[0]

    return np.asarray(run(weights, np.array([ids])))


def assert_same_completions(found, expected):
    assert [each.ids for each in found] == [each.ids for each in expected]
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one.log_probs, other.log_probs, atol=2e-4)
