"""The check of the fused kernels passes the right ones, and finds each way of being wrong."""

from dataclasses import replace

import jax
import pytest

from tests.tpu_engine.models import cases
from tests.tpu_engine.planning.accelerator import forgetting_compiled
from tpu_engine.models.families import architecture
from tpu_engine.models.kernels import attention, grouped
from tpu_engine.models.setup import Setup
from tpu_engine.models.spec.config import with_defaults
from tpu_engine.planning.on_devices import kernel_check
from tpu_engine.planning.on_devices.kernel_check import (
    MAX_ERROR,
    attention_cases,
    check_attention,
    check_experts,
    experts_cases,
)


def setup_of(family, mesh=None, config=None, **settings):
    arch = architecture(with_defaults(cases.FAMILIES[family] | (config or {}), "a test"))
    return Setup(arch, mesh=mesh or cases.mesh(), dtype="bfloat16", **settings)


def test_the_cases_are_the_models_own():
    sinks = attention_cases(setup_of("gpt_oss", config={"sliding_window": 4096}), 8192)
    assert [tuple(case) for case in sinks] == [
        (2176, 4, 2, 16, True, None, None, True, 0),
        (5248, 4, 2, 16, True, 4096, None, True, 0),
    ]
    assert {(case.window, case.soft_cap) for case in attention_cases(setup_of("gemma2"), 200)} == {(None, 2), (7, 2)}
    assert {(case.width, case.window) for case in attention_cases(setup_of("gemma2"), 6)} == {(128, None)}
    assert {case.causal for case in attention_cases(setup_of("qwen2_5_vl"), 200)} == {True, False}
    split = experts_cases(setup_of("qwen3_moe", cases.mesh(fsdp=2, tp=2)), 300)
    assert set(split) == {(600, (6, 8, 32)), (600, (6, 32, 8))}


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "config"), [("gpt_oss", {}), ("gemma2", {"attn_logit_softcapping": 50.0})], ids=["sinks", "cap"]
)
def test_splash_passes_in_bfloat16(family, config):
    windowed = {"sliding_window": 100, "layer_types": ["sliding_attention"] * 2, "head_dim": 128}
    check = check_attention(setup_of(family, config=config | windowed, attention="splash"), 256)
    assert check.agrees and 0 < check.error < MAX_ERROR / 2


@pytest.mark.parametrize(
    ("family", "config", "mistake"),
    [
        ("gpt_oss", {}, {"sinks": None}),
        ("gemma2", {"attn_logit_softcapping": 50.0}, {"soft_cap": None}),
        ("gemma2", {"attn_logit_softcapping": 50.0}, {"window": 101}),
    ],
)
def test_a_kernel_that_misses_one_option_fails(monkeypatch, family, config, mistake):
    def attend(q, k, v, tokens, setup, options):
        own = options._replace(**mistake) if setup.attention == "splash" else options
        return attention.vanilla(q, k.swapaxes(1, 2), v.swapaxes(1, 2), tokens, own)

    monkeypatch.setattr(kernel_check, "attend", attend)
    forgetting_compiled(monkeypatch, "_attention_error", (0, 1))
    windowed = {"sliding_window": 100, "layer_types": ["sliding_attention"] * 2}
    check = check_attention(setup_of(family, config=config | windowed, attention="splash"), 256)
    assert not check.agrees and check.error > 3 * MAX_ERROR


def test_a_kernel_that_cannot_compile_here_fails_with_the_cause():
    check = check_attention(setup_of("llama", attention="cudnn"), 128)
    assert not check.agrees and "cuDNN" in check.failure


@pytest.mark.full
def test_megablox_passes_in_bfloat16():
    check = check_experts(setup_of("mixtral", config={"intermediate_size": 32}, grouped="interpreted"), 128)
    assert check.agrees and 0 < check.error < MAX_ERROR / 2


def test_a_grouped_product_that_gives_nan_fails_and_the_plain_one_is_not_checked(monkeypatch):
    def multiply(rows, matrices, sizes, kernel, transposed):
        product = jax.lax.ragged_dot(rows, matrices.swapaxes(1, 2), sizes)
        return product if kernel == "tiled" else product.at[3, 3].set(float("nan"))

    monkeypatch.setattr(grouped, "multiply", multiply)
    forgetting_compiled(monkeypatch, "_experts_error", (0, 1, 2))
    setup = setup_of("mixtral", config={"intermediate_size": 32}, grouped="megablox")
    check = check_experts(setup, 16)
    assert (check.agrees, check.error, check.failure) == (False, None, None)
    assert check_experts(replace(setup, grouped="tiled"), 16) is None
    assert check_experts(setup_of("llama", grouped="megablox"), 16) is None
