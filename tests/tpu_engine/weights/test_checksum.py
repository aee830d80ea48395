import jax
import numpy as np
import pytest

from tpu_engine.hardware.sharding import make_mesh, sharding
from tpu_engine.weights.checksum import checksum, sum_of_hashes, summarize

MATRIX = np.random.default_rng(0).standard_normal((2, 16, 16), np.float32)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_values_that_move_or_change_sign_change_it(dtype):
    x = MATRIX.astype(dtype)
    variants = [x, x.swapaxes(1, 2), x[::-1], x[:, ::-1], x[..., ::-1], -x, np.roll(x, 1)]
    sums = [checksum({"a": variant, "b": x + x}) for variant in variants] + [checksum({"a": x + x, "b": x})]
    assert len(set(sums)) == len(sums)


def test_it_is_the_same_on_any_mesh_and_in_every_release():
    mesh = make_mesh({"dp": 1, "fsdp": 4, "tp": 2, "sp": 1}, jax.devices())
    x = np.arange(512, dtype=np.float32).reshape(2, 16, 16)
    assert checksum({"a": jax.device_put(x, sharding(mesh, x.shape, (None, "mlp", "embed")))}) == checksum({"a": x})
    assert checksum({"a": x}) == 255764597


def test_arrays_of_several_shapes_and_types_have_the_released_checksum():
    assert checksum({"a": MATRIX, "b": MATRIX[0].astype("bfloat16"), "c": np.int32(7)}) == 4070804128


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_one_value_that_is_not_finite_is_noticed_on_any_device(value):
    mesh = make_mesh({"dp": 1, "fsdp": 4, "tp": 2, "sp": 1}, jax.devices())
    x = MATRIX.copy()
    x[1, 9, 13] = value
    good, bad = jax.device_put([MATRIX, x], sharding(mesh, x.shape, (None, "mlp", "embed")))
    assert summarize([good, good]).is_finite
    assert not summarize([good, bad]).is_finite


def test_it_needs_no_copy_of_the_arrays():
    mesh = make_mesh({"dp": 1, "fsdp": 4, "tp": 2, "sp": 1}, jax.devices())
    shape = (8, 512, 512)
    stack = jax.ShapeDtypeStruct(shape, "float32", sharding=sharding(mesh, shape, (None, "mlp", "embed")))
    memory = sum_of_hashes.lower(stack, np.uint32(1)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 100
