"""A setting is implemented, or refused by name."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from tasks.checks import preflight
from tasks.checks.pinning import pin_recipe
from tasks.checks.trained_weights import check_lora
from tests import tiny
from tests.tpu_engine.models import cases
from tpu_engine.errors import BadInput
from tpu_engine.generation.sampler import generate
from tpu_engine.generation.sequences import Sampling
from tpu_engine.methods.placement import place_model
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.dropout import dropout, token_seeds
from tpu_engine.models.families import architecture
from tpu_engine.models.inputs import Tokens
from tpu_engine.models.spec.block import Dropout
from tpu_engine.models.spec.config import read_config, with_defaults
from tpu_engine.models.spec.kernel_choice import choose_kernel
from tpu_engine.recipe import load_recipe
from tpu_engine.weights.convert.model_source import pin_source


def config_of(name, **changes):
    return with_defaults(cases.FAMILIES[name] | changes, "config.json")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"model_type": "bloom"}, "model_type = 'bloom'.*gpt_neox"),
        ("llama", {"num_key_value_heads": 3}, "3 key and value heads"),
        ("qwen2", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("mistral", {"layer_types": ["full_attention"] * 2}, "layer_types"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 5.0}, "attn_logit_softcapping"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gptj", {"activation_function": "mish"}, "activation_function"),
        ("falcon", {"new_decoder_architecture": True}, "parallel_attn"),
        ("mpt", {"attn_config": {"alibi_bias_max": 16}}, "alibi_bias_max"),
        ("mpt", {"attn_config": {"qk_ln": True}}, "qk_ln"),
        ("opt", {"layerdrop": 0.1}, "layerdrop"),
        ("mixtral", {"router_jitter_noise": 0.1}, "router_jitter_noise"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen2_5_vl", {"hidden_size": 64}, "mrope_section"),
        ("llama", {"rope_scaling": cases.CASES["phi3 longrope"]["rope_scaling"]}, "'longrope' is not supported"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "is_causal|use_bidirectional_attention"),
        ("gemma4_text", {"per_layer_config": {"1": {"head_dim": 4}}}, "differs between layers of one type"),
        ("nemotron_h", {"time_step_limit": [0.0, 0.5]}, "time_step_limit"),
        ("nemotron_h", {"residual_in_fp32": True}, "residual_in_fp32"),
        ("nemotron_h", {"n_groups": 3}, "n_groups = 3 does not divide"),
        ("deepseek_v3", {"n_group": 3}, "n_group = 3"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("qwen4_moe_text", {"ple_layer_ids": [1]}, "ple_layer_ids"),
        ("palm", {"num_key_value_heads": 2}, "no setting num_key_value_heads"),
        ("lt", {"hidden_size": "big"}, "hidden_size must be a positive integer"),
    ],
)
def test_unsupported_configs(name, changes, message):
    with pytest.raises(BadInput, match=message):
        architecture(config_of(name, **changes))


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("mpt", {"model.attention": "splash"}, "splash has no position bias"),
        ("gpt2", {"model.attention": "sdpa"}, "sdpa has no attention dropout"),
        ("gemma2", {"model.attention": "sdpa"}, "sdpa has no soft cap"),
        ("mixtral", {"model.lora": {"targets": ["w1"]}}, "cannot adapt w1"),
        ("llama", {"model.lora": {"targets": ["experts"]}}, "cannot adapt experts"),
        ("mixtral", {"model.lora": {"targets": ["experts"], "dropout": 0.1}}, "model.lora.dropout"),
        ("gpt_oss", {"model.attention": "sdpa"}, "sdpa has no sinks"),
        ("muse_glimmer", {"model.vision": "trained"}, "no vision tower"),
        ("nemotron_h", {"model.lora": {"targets": ["out_proj"]}}, "cannot adapt out_proj"),
        ("nemotron_h", {"model.lora": {"targets": ["experts"], "gate_up_rank": 4}}, "experts have no gate"),
        ("t5", {"method": "dpo"}, "t5 models train with sft"),
        ("llama", {"model.vision": "trained"}, "no vision tower"),
        ("llama", {"model.config": {"hiden_size": 8}}, "did you mean 'hidden_size'"),
        ("mpt", {"model.config": {"attn_config": {"clip": 8}}}, "model.config.attn_config: unknown key 'clip'"),
        ("llama", {"model.config": {"model_type": "palm"}}, "needs from_scratch"),
        ("llama", {"model.from_scratch": True, "model.lora": {"rank": 2}}, "takes no lora"),
    ],
)
def test_unsupported_recipes(tmp_path, name, overrides, message):
    with pytest.raises(BadInput, match=message):
        recipe = load_recipe(cases.write_project(tmp_path, cases.FAMILIES[name]), overrides)
        preflight.check_model(recipe, read_config(pin_source(recipe.model).uri("config.json")))


def test_gpt_oss_balances_its_experts_only_when_asked():
    assert not architecture(config_of("gpt_oss")).has_penalty
    assert architecture(config_of("gpt_oss", output_router_logits=True)).has_penalty


def test_a_tpu_gets_splash_unless_the_model_needs_more():
    kernels = {
        name: choose_kernel(architecture(config_of(name)), "auto", "tpu", "bfloat16", True) for name in cases.FAMILIES
    }
    assert {name for name in kernels if kernels[name] == "blockwise"} == {"gpt2", "falcon", "mpt", "t5", "lt"}
    assert set(kernels.values()) == {"splash", "blockwise"}


def test_nothing_goes_past_the_last_learned_position(tmp_path):
    config = cases.FAMILIES["gpt2"] | {"n_positions": 20}
    recipe = load_recipe(cases.write_project(tmp_path, config))
    with pytest.raises(BadInput, match=r"data\.max_length.*20 positions"):
        pin_recipe(recipe).prepare()
    setup, weights = cases.random_model(config)
    assert [len(answer.ids) for answer in generate(setup, weights, [[5] * 18, [5] * 3], Sampling(8))] == [3, 8]
    with pytest.raises(BadInput, match="21 tokens"):
        generate(setup, weights, [[5] * 21], Sampling(8))


def test_nothing_goes_past_the_length_at_which_longrope_changes(tmp_path):
    config = cases.CASES["phi3 longrope"] | {"original_max_position_embeddings": 20}
    recipe = load_recipe(cases.write_project(tmp_path, config))
    with pytest.raises(BadInput, match=r"data\.max_length.*20 positions"):
        pin_recipe(recipe).prepare()
    with pytest.raises(BadInput, match="21 tokens"):
        generate(*cases.random_model(config), [[5] * 21], Sampling(8))


def test_nothing_goes_past_the_budget_of_qwen4s_indexer(tmp_path):
    config = cases.FAMILIES["qwen4_text"] | {"indexer_budget": 20}
    recipe = load_recipe(cases.write_project(tmp_path, config))
    with pytest.raises(BadInput, match=r"data\.max_length.*20 positions by indexer_budget"):
        pin_recipe(recipe).prepare()
    with pytest.raises(BadInput, match=r"21 tokens.*indexer_budget"):
        generate(*cases.random_model(config), [[5] * 21], Sampling(8))


def test_new_tokens_under_lora_need_their_rows_for_each_layer(tmp_path):
    config = cases.GEMMA4_SMALL | cases.COMMON | {"model_type": "gemma4_text"}
    model = {"add_tokens": ["<|new|>"], "lora": {"also_train": ["embed_tokens"]}}
    recipe = load_recipe(cases.write_project(tmp_path, config, model=model))
    (tmp_path / "model/model.safetensors").touch()
    source = pin_source(recipe.model)
    with pytest.raises(BadInput, match="embed_tokens_per_layer"):
        check_lora(recipe, source, read_config(source.uri("config.json")))


def test_dropout_drops_its_share_and_keeps_the_mean():
    ids = np.arange(64).reshape(2, 32)
    masks = [
        np.asarray(dropout(np.ones((2, 32, 512)), 0.25, token_seeds(jax.random.key(step), ids, ids), site))
        for step, site in [(0, "a"), (0, "b"), (1, "a")]
    ]
    assert (masks[0] == 0).mean() == pytest.approx(0.25, abs=0.01) and masks[0].mean() == pytest.approx(1, abs=0.01)
    for other in (masks[1], masks[2], masks[0][::-1], masks[0][..., ::-1]):
        assert ((masks[0] == 0) & (other == 0)).mean() == pytest.approx(0.25**2, abs=0.01)


def test_each_dropout_rate_acts_in_supervised_training_only(tmp_path):
    setup, weights = cases.random_model(cases.FAMILIES["gpt2"] | {"n_layer": 1})
    tokens = Tokens(cases.example(8)[None], np.arange(8)[None], np.ones((1, 8), int))
    setups = [replace(setup, arch=replace(setup.arch, dropout=Dropout(**{site: 0.5}))) for site in Dropout._fields]
    dpo = load_recipe(tiny.write_project(tmp_path, method="dpo"))
    setups.append(place_model(setup.mesh, dpo, config_of("gpt2", n_layer=1)).setup)

    def changes(weights):
        plain = Decoder(setup, weights)(tokens)
        return [abs(Decoder(each, weights)(tokens, jax.random.key(0)) - plain).max() > 1e-3 for each in setups]

    assert jax.jit(changes)(weights) == [True] * len(Dropout._fields) + [False]
