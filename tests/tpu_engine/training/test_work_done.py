"""Guards on the work that programs do, counted at a small size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.hlo_counts import Counts, count
from tests import tiny
from tests.engine import Engine
from tests.tpu_engine.models import cases
from tpu_engine.data.rows import Rows
from tpu_engine.hardware.sharding import constrain, sharding
from tpu_engine.methods import objective
from tpu_engine.methods.batches import MOST_STEP_WIDTHS, row_width, step_widths
from tpu_engine.models.kernels.lookup import look_up

SETUP = cases.random_model(cases.FAMILIES["llama"])[0]


def test_the_counter_multiplies_by_loops():
    mesh = cases.mesh(fsdp=8)

    def program(x, stack):
        return jax.lax.scan(lambda x, weight: (x @ constrain(weight, mesh), None), jnp.sort(x), stack)[0]

    stack = jax.ShapeDtypeStruct((5, 64, 64), "float32", sharding=sharding(mesh, (5, 64, 64), (None, "embed")))
    x = jax.ShapeDtypeStruct((3, 64), "float32", sharding=sharding(mesh))
    found = count(jax.jit(program).lower(x, stack).compile().as_text())
    assert found == Counts(flops=5 * 2 * 3 * 64 * 64, collective_bytes=5 * 4 * 64 * 64, sorted_values=3 * 64)


def test_a_lookup_is_no_product_and_sums_a_common_tokens_gradient_exactly():
    mesh, ids = cases.mesh(fsdp=2, tp=2, sp=2), np.full((2, 2048), 40)
    gradient = jax.jit(jax.grad(lambda table: look_up(table, ids, mesh, "bfloat16").astype("float32").sum()))
    table = jax.device_put(np.zeros((64, 8), np.float32), sharding(mesh, (64, 8), ("vocab", "embed")))
    assert np.asarray(gradient(table))[:, 0].tolist() == [4096 * (token == 40) for token in range(64)]
    assert count(gradient.lower(table).compile().as_text()).flops == 0


@pytest.mark.parametrize("shape", [(4, 6), (3, 6), (4, 1)])
@pytest.mark.parametrize("axes", [{"dp": 2, "fsdp": 2, "sp": 2}, {"fsdp": 2, "tp": 4}])
def test_a_lookup_is_right_whichever_sizes_the_mesh_divides(shape, axes):
    rng, mesh = np.random.default_rng(0), cases.mesh(**axes)
    table, ids = rng.standard_normal((12, 8), np.float32), rng.integers(0, 12, shape)
    slope = rng.standard_normal((*shape, 8), np.float32)

    @jax.jit
    def with_gradient(table):
        rows, back = jax.vjp(lambda table: look_up(table, ids, mesh, "float32"), table)
        return rows, *back(slope)

    rows, gradient = with_gradient(table)
    np.testing.assert_array_equal(rows, table[ids])
    np.testing.assert_allclose(gradient, np.einsum("btv,btd->vd", np.eye(12)[ids], slope), atol=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_one_long_row_does_not_widen_the_other_steps(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.lognormal(rng.uniform(3, 6), rng.uniform(0.1, 0.5), 1000).astype(int) + 1
    widths = step_widths(np.append(lengths, 32768), 8, SETUP)
    assert widths == sorted(set(widths)) and widths[-1] == 32768 and len(widths) <= MOST_STEP_WIDTHS
    chosen = [min(width for width in widths if width >= step.max()) for step in lengths.reshape(-1, 8)]
    assert np.median(chosen) <= row_width(max(lengths.max(), 128), SETUP)
    assert len(step_widths(np.append(rng.integers(2000, 2049, 200), 90), 8, SETUP)) == 1  # Packed rows.


@pytest.mark.full
@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_steps_of_several_widths_train_as_steps_of_one_do(tmp_path, monkeypatch, method):
    def trained(folder):
        folder.mkdir()
        recipe = tiny.write_alignment(folder, "dpo")
        rows = tiny.pair_rows(12)
        rows[0]["prompt"] = "long " * 50
        tiny.write_rows(folder / "train.jsonl", rows)
        settings = {"data.packing": False, "data.max_length": 512, "train.batch_size": 4, "train.steps": 3}
        engine = Engine(recipe, settings | {"method": method})
        engine.run("train")
        return engine

    several = trained(tmp_path / "several")
    assert len(step_widths(Rows(several.data.train).lengths, 4, SETUP)) == 2
    monkeypatch.setattr(objective, "step_widths", lambda *inputs: step_widths(*inputs)[-1:])
    one = trained(tmp_path / "one")
    for name in ("loss", "grad_norm"):
        assert several.metrics(name) == pytest.approx(one.metrics(name), rel=1e-4)
