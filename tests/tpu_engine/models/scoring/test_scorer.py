import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests import tiny
from tests.engine import Engine
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.scoring import scorer, tiled_head

ROWS, WIDTH = 4, 26


@pytest.fixture(scope="module", params=[1, 8], ids=["one device", "sharded"])
def both_ways(request, tmp_path_factory):
    mesh = {"compute.mesh": {"fsdp": 2, "tp": 2, "sp": 2}} if request.param == 8 else {}
    engine = Engine(tiny.write_project(tmp_path_factory.mktemp("scorer")), mesh, request.param)
    setup, weights = engine.model().setup, engine.start_weights()

    def chunked(table, hidden, ids, supervised):
        return scorer.score(Decoder(setup, weights | {"embed.weight": table}), hidden, ids, supervised, 0.6)

    def dense(table, hidden, ids, supervised):
        log_probs = jax.nn.log_softmax(hidden[:, :-1] @ table.T / 0.6)
        return jnp.pad(jnp.take_along_axis(log_probs, ids[:, 1:, None], -1)[..., 0], [(0, 0), (1, 0)]) * supervised

    def with_gradient(function):
        def run(hidden, ids, supervised, slope):
            value, back = jax.vjp(lambda *x: function(*x, ids, supervised), weights["embed.weight"], hidden)
            return value, back(slope)

        return jax.jit(run)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiled_head, "MIN_CHUNK", 1)
        patch.setitem(tiled_head.WEIGHTS_PER_TILE, "cpu", 66 * 32)  # Four tiles, or two under tp.
        patch.setitem(tiled_head.LOGITS_PER_CHUNK, "cpu", 4 * setup.arch.vocab)  # Several chunks, the last one short.
        yield with_gradient(chunked), with_gradient(dense)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.floats(0, 1))
@example(0, 0.0)
@example(0, 1.0)
def test_chunks_give_what_full_logits_give(both_ways, seed, share):
    rng = np.random.default_rng(seed)
    supervised = (rng.random((ROWS, WIDTH)) < share) & (np.arange(WIDTH) > 0)
    hidden, slope = rng.standard_normal((ROWS, WIDTH, 32), np.float32), rng.standard_normal((ROWS, WIDTH), np.float32)
    ids = rng.integers(0, 264, slope.shape)
    found, expected = (way(hidden, ids, supervised, slope) for way in both_ways)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, expected)
