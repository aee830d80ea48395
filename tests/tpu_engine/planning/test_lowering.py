"""Programs are traced and lowered for TPUs that are not here."""

import jax
import pytest

from benchmarks.recipes import saved_arrays, saved_weights
from tests.marks import quick_only_for
from tests.tpu_engine.models import cases
from tpu_engine.hardware.sharding import absent_tpu_mesh
from tpu_engine.hardware.specs import V6E
from tpu_engine.models.inputs import ModuleSettings
from tpu_engine.models.kernels.splash import splash_attention
from tpu_engine.models.spec.config import with_defaults
from tpu_engine.planning.estimate import GIB, Estimate
from tpu_engine.planning.programs.lowering import inspect
from tpu_engine.planning.search import describe
from tpu_engine.planning.slice_types import SliceType
from tpu_engine.planning.strategies import Strategy
from tpu_engine.protocol.stages.plan import PlanRequest
from tpu_engine.recipe import Recipe

TPU = SliceType.named("v6e-4")
EXPERTS_TOO = {"lora": {"targets": ["all-linear", "experts", "router"]}}
STEPS = {
    "a pattern": ("qwen3_5_text", "full", {"lora": {}}),
    "a quantized pattern": ("gemma4_text", "dots", {"lora": {}, "quantize": "int8"}),
    "groups": ("gemma4", "none", {"lora": {}}),
    "quantized experts": ("qwen3_moe", "none", {"lora": {}, "quantize": "int4"}),
    "groups that train": ("gemma4", "full", {}),
    "a pattern with experts that train": ("gemma4_text", "none", {}),
    "adapted experts": ("gpt_oss", "none", EXPERTS_TOO),
}


def workload(config, model, length=128):
    values = {"model": {"source": "a/b", **model}, "data": {"max_length": length}, "train": {"batch_size": 4}}
    return describe(
        Recipe.model_validate(values), PlanRequest(tpu=TPU.name, config=with_defaults(config, "test")), None
    )


@pytest.mark.parametrize("name", quick_only_for(["adapted experts"], STEPS))
def test_a_step_saves_no_weights_for_its_gradient(name):
    family, remat, model = STEPS[name]
    assert saved_weights(workload(cases.FAMILIES[family], model), TPU, Strategy(1, 4, 1, 1, 1, remat)) == []


def test_a_layer_that_is_handed_its_slices_is_seen_to_save_them(monkeypatch):
    def sliced_early(stack, index, mesh, is_trained):
        return stack[index]

    monkeypatch.setattr("tpu_engine.models.stack.InStack", sliced_early)
    assert saved_weights(workload(cases.FAMILIES["llama"], {"lora": {}}), TPU, Strategy(1, 4, 1, 1, 1, "none"))


@pytest.mark.full
@pytest.mark.parametrize(
    ("config", "remat"),
    [
        ({"model_type": "llama"}, "dots"),
        ({"model_type": "llama"}, "none"),
        ({"model_type": "qwen3_5_moe"}, "none"),
        ({"model_type": "qwen3_moe"}, "dots"),
        ({"model_type": "gemma2"}, "none"),
    ],
    ids=str,
)
def test_the_arithmetic_errs_high_on_what_a_model_of_real_size_saves(config, remat):
    work, strategy = workload(config, {"lora": {}}, length=1024), Strategy(1, 4, 1, 1, 1, remat)
    saved = sum(x.size * x.dtype.itemsize for x in saved_arrays(work, TPU, strategy)) / TPU.devices / GIB
    assert 0.99 < Estimate(work, TPU).memory(strategy).saved / saved < 1.3


def test_a_kernels_buffers_are_added_up():
    setup = ModuleSettings(mesh=absent_tpu_mesh({"dp": 1}, V6E))
    q, segments = jax.ShapeDtypeStruct((1, 2048, 2, 256), "bfloat16"), jax.ShapeDtypeStruct((1, 2048), "int32")
    traced = jax.jit(lambda q, ids: splash_attention(q, q, q, ids, None, True, None, None, setup)).trace(q, segments)
    # For blocks of 1,024, twice over: q, k, v and the result; a float32 sum; four columns of 128 lanes; the keys' ids.
    by_hand = 2 * 1024 * (4 * 256 * 2 + 256 * 4 + 4 * 128 * 4 + 8 * 4)
    assert list(inspect(traced).kernel_bytes.values()) == [by_hand]
