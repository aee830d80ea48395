"""For the same examples, no layout changes the loss or the gradient."""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest

from tests import tiny
from tests.engine import Engine, assert_same, whole_gradient
from tests.marks import quick_only_for
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.inputs import AttentionOptions, Branches, Tokens
from tpu_engine.models.kernels.attention import attend

LORA = {"model.lora": {"rank": 4, "dropout": 0.3}}
PLAIN = {"data.packing": False, "model.attention": "vanilla", "train.remat": "none"}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    recipe = tiny.write_project(tmp_path_factory.mktemp("layout"), train={"batch_size": 16})
    tiny.write_rows(recipe.with_name("train.jsonl"), tiny.chat_rows(13))
    return recipe


@pytest.fixture(scope="module")
def plain(project):
    return functools.cache(lambda lora: whole_gradient(Engine(project, PLAIN | (LORA if lora else {}))))


def mesh(**axes):
    return {"compute.mesh": {"fsdp": 1, **axes}}


LAYOUTS = {
    "packed": ({}, 1),
    "accumulation 2": ({"train.accumulation": 2, "data.packing": False}, 1),
    "accumulation 4": ({"train.accumulation": 4}, 1),
    "dp": (mesh(dp=8), 8),
    "fsdp, full remat": (mesh(fsdp=8) | {"train.remat": "full"}, 8),
    "tp": (mesh(tp=8), 8),
    "sp": (mesh(sp=8), 8),
    "sdpa, dots remat": ({"model.attention": "sdpa", "train.remat": "dots"}, 1),
    "splash": ({"model.attention": "splash"}, 1),
    "splash on a mixed mesh": ({"model.attention": "splash"} | mesh(fsdp=2, tp=2, sp=2), 8),
    "LoRA dropout, packed, accumulated and sharded": (LORA | {"train.accumulation": 2} | mesh(dp=2, tp=2, sp=2), 8),
}


@pytest.mark.parametrize("layout", quick_only_for(["packed", "accumulation 2", "tp"], LAYOUTS))
def test_loss_and_gradient(project, plain, layout):
    overrides, devices = LAYOUTS[layout]
    metrics, grads = whole_gradient(Engine(project, overrides, devices))
    expected_metrics, expected_grads = plain("model.lora" in overrides)
    assert metrics["loss"] == pytest.approx(expected_metrics["loss"], abs=1e-5)
    assert_same(grads, expected_grads, atol=1e-5)
    assert all(np.abs(grad).max() > 1e-3 for grad in grads.values())


def test_dropout_is_applied(project, plain):
    without, _ = whole_gradient(Engine(project, PLAIN | {"model.lora": {"rank": 4}}))
    assert abs(without["loss"] - plain(True)[0]["loss"]) > 1e-4


@pytest.mark.parametrize("kernel", ["vanilla", "sdpa", "splash"])
def test_a_packed_example_cannot_see_its_neighbour_or_its_future(project, kernel):
    engine = Engine(project, {"model.attention": kernel})
    setup, weights = engine.model().setup, engine.start_weights()
    ids = np.tile(np.random.default_rng(0).integers(3, 200, 128), (3, 1))
    ids[1, :50] += 1
    ids[2, 100] += 1
    segments, positions = np.tile(np.repeat([1, 2], [50, 78]), (3, 1)), np.tile(np.r_[:50, :78], (3, 1))
    hidden = jax.jit(lambda *inputs: Decoder(setup, weights)(Tokens(*inputs)))(ids, positions, segments)
    moved = np.abs(hidden[1:] - hidden[0]).max(-1) > 1e-6
    assert moved.tolist() == [[True] * 50 + [False] * 78, [False] * 100 + [True] * 28]


@pytest.mark.parametrize("window", [None, 90])
def test_long_rows_in_steps_give_what_sdpa_gives(project, window):
    rng, setup = np.random.default_rng(0), Engine(project).model().setup
    positions, segments = np.r_[:100, :80, 80:140, 80:110][None], np.repeat([1, 2], [100, 170])[None]
    tokens = Tokens(positions, positions, segments, Branches(np.repeat([0, 1, 2], [180, 60, 30])[None], 2, 270))
    q, slope, k, v = (rng.standard_normal((1, 270, heads, 8), np.float32) for heads in (4, 4, 2, 2))

    def with_gradient(kernel):
        own = replace(setup, attention=kernel)
        out, back = jax.vjp(lambda *x: attend(*x, tokens, own, AttentionOptions(window=window)), q, k, v)
        return out, *back(slope)

    found, expected = (jax.jit(with_gradient, static_argnums=0)(kernel) for kernel in ("vanilla", "sdpa"))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, expected)
