from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import tiny
from tests.engine import Engine
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.scoring import tiled_head
from tpu_engine.models.scoring.divergence import Prediction, compare


@pytest.mark.full
@pytest.mark.parametrize(("beta", "devices"), [(0, 1), (1, 1), (0.3, 8)])
def test_tiles_give_what_full_logits_give_and_those_never_exist(tmp_path, monkeypatch, beta, devices):
    """The teacher has a soft cap, another width and a larger vocabulary."""
    monkeypatch.setattr(tiled_head, "MIN_CHUNK", 1)
    monkeypatch.setitem(tiled_head.WEIGHTS_PER_TILE, "cpu", 66 * 80)
    monkeypatch.setitem(tiled_head.LOGITS_PER_CHUNK, "cpu", 8 * 264)
    mesh = {"compute.mesh": {"fsdp": 2, "tp": 2, "sp": 2}} if devices == 8 else {}
    engine = Engine(tiny.write_project(tmp_path), mesh, devices)
    setup, weights = engine.model().setup, engine.start_weights()
    rng = np.random.default_rng(0)
    table, hidden = rng.standard_normal((264, 32), np.float32) / 3, rng.standard_normal((4, 26, 32), np.float32)
    their_table = np.pad(table, [(0, 8), (0, 16)], constant_values=0.01) + rng.normal(0, 0.1, (272, 48)).astype("f")
    theirs = np.pad(hidden, [(0, 0), (0, 0), (0, 16)], constant_values=1)
    supervised, slope = (rng.random((4, 26)) < 0.7) & (np.arange(26) > 0), rng.standard_normal((4, 26), np.float32)

    def tiled(table, hidden):
        student = Decoder(setup, weights | {"embed.weight": table})
        teacher = Decoder(
            replace(setup, arch=replace(setup.arch, logit_cap=9.0)), weights | {"embed.weight": their_table}
        )
        return tuple(compare(Prediction(student, hidden), Prediction(teacher, theirs), supervised, beta, 0.7))

    def dense(table, hidden):
        q = jax.nn.softmax(hidden @ table.T / 0.7)
        p = jax.nn.softmax(9 * jnp.tanh(theirs @ their_table[:264].T / 9) / 0.7)

        def kl(a, b):
            return (a * jnp.log(a / b)).sum(-1)

        mixture = beta * p + (1 - beta) * q
        divergence = {0: kl(p, q), 1: kl(q, p)}.get(beta, beta * kl(p, mixture) + (1 - beta) * kl(q, mixture))
        return [jnp.roll(x, 1, axis=1) * supervised for x in (divergence, 1.0 * (q.argmax(-1) == p.argmax(-1)))]

    def with_gradient(function):
        def total(table, hidden):
            divergence, agreement = function(table, hidden)
            return (divergence * slope).sum(), (divergence, agreement)

        return jax.jit(jax.grad(total, (0, 1), has_aux=True))

    found, expected = (with_gradient(way)(table, hidden) for way in (tiled, dense))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, expected)
    assert 0.2 < expected[1][1].sum() / supervised.sum() < 0.9
    assert "x264xf32" not in with_gradient(tiled).lower(table, hidden).as_text()
