import jax
import numpy as np
import pytest

from tpu_engine.hardware.sharding import make_mesh, sharding
from tpu_engine.weights.checksum import checksum, sum_of_hashes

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


def test_it_needs_no_copy_of_the_arrays():
    mesh = make_mesh({"dp": 1, "fsdp": 4, "tp": 2, "sp": 1}, jax.devices())
    shape = (8, 512, 512)
    stack = jax.ShapeDtypeStruct(shape, "float32", sharding=sharding(mesh, shape, (None, "mlp", "embed")))
    memory = sum_of_hashes.lower({1: stack, 2: stack}).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 100
