"""What podtune chooses for a GPU. The devices are records of what JAX says of each."""

import os
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

from tests.tpu_engine.models import cases
from tpu_engine.hardware import gpu_memory
from tpu_engine.hardware.sharding import device_memory, host_memory
from tpu_engine.models.spec.config import with_defaults
from tpu_engine.recipe import Recipe
from tpu_engine.training import throughput
from tpu_engine.weights.sharded_model import ShardedModel

H100 = {"platform": "gpu", "device_kind": "NVIDIA H100 80GB HBM3"}  # A compile-only device says no more.
A100 = {"platform": "gpu", "device_kind": "NVIDIA A100-SXM4-40GB"}
L4 = {"platform": "gpu", "device_kind": "NVIDIA L4", "compute_capability": "8.9"}
GH200 = {"platform": "gpu", "device_kind": "NVIDIA GH200 480GB", "compute_capability": "9.0"}
T4 = {"platform": "gpu", "device_kind": "Tesla T4", "compute_capability": "7.5"}
MI300 = {"platform": "gpu", "device_kind": "AMD Instinct MI300X", "compute_capability": "gfx942"}
TPU = {"platform": "tpu", "device_kind": "TPU v5 lite"}


def mesh_of(device):
    return SimpleNamespace(devices=np.array([SimpleNamespace(**device)]), size=1)


@pytest.mark.parametrize(
    ("device", "head_dim", "dtype", "kernel"),
    [
        (H100, 256, "auto", "cudnn"),
        (GH200, 256, "auto", "cudnn"),
        (H100, 512, "auto", "blockwise"),
        (H100, 100, "auto", "blockwise"),
        (H100, 128, "float32", "blockwise"),
        (A100, 128, "auto", "cudnn"),
        (A100, 256, "auto", "blockwise"),
        (L4, 128, "auto", "cudnn"),
        (T4, 128, "auto", "blockwise"),
        (MI300, 128, "auto", "blockwise"),
        (TPU, 128, "float16", "blockwise"),
    ],
)
def test_an_accelerator_gets_a_kernel_of_linear_memory(device, head_dim, dtype, kernel):
    recipe = Recipe.model_validate({"model": {"source": "some/model"}, "store": "/"})
    recipe = recipe.model_copy(update={"model": recipe.model.model_copy(update={"dtype": dtype})})
    config = with_defaults(cases.FAMILIES["llama"] | {"head_dim": head_dim}, "config.json")
    assert ShardedModel.on(mesh_of(device), recipe, config).setup.attention == kernel


@pytest.mark.parametrize(
    ("device", "gib", "mfu"), [(H100, 20, 100 / 989), (L4, 20, None), (TPU, 15.75, 100 / 197)], ids=str
)
def test_a_gpu_is_asked_for_its_memory_and_every_device_for_its_peak(monkeypatch, device, gib, mfu):
    stats = {"bytes_limit": 20 * 2**30, "peak_bytes_in_use": 7 * 2**30}
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(memory_stats=lambda: stats)])
    mesh = mesh_of(device)
    assert device_memory(mesh) == gib * 2**30
    speed = throughput.speed(SimpleNamespace(setup=SimpleNamespace(mesh=mesh)), tokens=10, flops=2e14, seconds=2)
    assert speed["peak_memory_gib"] == 7 and speed["mfu"] == pytest.approx(mfu)


@pytest.mark.parametrize(
    ("own", "share"),
    [({}, 0.92), ({"XLA_CLIENT_MEM_FRACTION": "0.3"}, 0.3), ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.4"}, 0.4)],
)
def test_jax_takes_nearly_all_of_a_gpu_unless_the_user_has_said_how_much(monkeypatch, own, share):
    monkeypatch.setattr(os, "environ", dict(own))
    gpu_memory.raise_limits()
    assert generate_pjrt_gpu_plugin_options()["memory_fraction"] == share


@pytest.mark.parametrize("own", [None, "7"])
def test_the_host_may_pin_all_its_memory_unless_the_user_has_said_how_much(monkeypatch, own):
    monkeypatch.setattr(os, "environ", {"XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB": own} if own else {})
    gpu_memory.raise_limits()
    assert os.environ["XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"] == (own or str(host_memory() // 2**30))
