import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tpu_engine.models.kernels import grouped
from tpu_engine.models.kernels.grouped import multiply


def value_and_gradients(kernel, sizes, transposed=False):
    def run(rows, matrices, slope):
        def product(rows, matrices):
            given = matrices.swapaxes(1, 2) if transposed else matrices
            return multiply(rows, given, jnp.array(sizes), kernel, transposed)

        value, back = jax.vjp(product, rows, matrices)
        return value, *back(slope)

    return jax.jit(run)


@pytest.mark.parametrize("kernel", ["interpreted", "tiled"])
@pytest.mark.parametrize(
    ("sizes", "inner", "columns", "transposed"), [([150, 0, 3, 47], 600, 16, True), ([0, 5, 0], 16, 530, False)]
)
def test_each_row_gets_its_own_experts_product(monkeypatch, kernel, sizes, inner, columns, transposed):
    monkeypatch.setattr(grouped, "MOST_COPIED_WEIGHTS", 30_000)  # The tiles then take several rounds.
    rng = np.random.default_rng(0)
    rows, slope = (rng.standard_normal((sum(sizes), width), np.float32) for width in (inner, columns))
    matrices = rng.standard_normal((len(sizes), inner, columns), np.float32)
    chosen = np.eye(len(sizes), dtype=np.float32)[np.repeat(range(len(sizes)), sizes)]
    expected = (
        np.einsum("re,ri,eio->ro", chosen, rows, matrices),
        np.einsum("re,ro,eio->ri", chosen, slope, matrices),
        np.einsum("re,ri,ro->eio", chosen, rows, slope),
    )
    results = value_and_gradients(kernel, sizes, transposed)(rows, matrices, slope)
    for found, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-3)


@pytest.mark.parametrize(("row_count", "groups"), [(3, 8), (64, 8), (100, 7), (16384, 128)])
def test_tiles_hold_every_row_of_any_routing_in_at_most_twice_the_room(row_count, groups):
    rng = np.random.default_rng(row_count)
    lay_out = jax.jit(lambda sizes: grouped._lay_out(sizes, row_count, matrix_size=768 * 2048))
    for evenness in np.repeat([0.02, 1, 100], 30):
        sizes = rng.multinomial(row_count, rng.dirichlet([evenness] * groups))
        tiles = jax.device_get(lay_out(sizes))
        assert tiles.rows.ravel()[tiles.places].tolist() == list(range(row_count))
        assert (tiles.rows < row_count).sum() == row_count and tiles.rows.size <= 2 * row_count
        assert (tiles.groups.ravel()[tiles.places // tiles.rows.shape[-1]] == np.repeat(range(groups), sizes)).all()


@pytest.mark.parametrize(("inner", "columns"), [(2880, 5760), (2880, 16), (16, 704)])
def test_both_passes_lower_to_tpu_kernels_at_real_widths(inner, columns):
    shapes = [(8192, inner), (32, inner, columns), (8192, columns)]
    traced = value_and_gradients("megablox", [256] * 32).trace(*(jax.ShapeDtypeStruct(x, "bfloat16") for x in shapes))
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("@tpu_custom_call") == 3 and "dot_general" not in text
