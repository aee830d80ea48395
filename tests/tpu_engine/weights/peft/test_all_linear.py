"""PEFT's `all-linear` also adapts routers, fused experts and linear modules outside the layers."""

import json

import numpy as np
import pytest

from tests import tiny
from tests.engine import assert_same
from tests.marks import extra
from tests.tpu_engine.models import cases
from tests.tpu_engine.weights.peft import test_adapters
from tests.tpu_engine.weights.peft.test_adapters import checked
from tpu_engine.errors import BadInput
from tpu_engine.models.families import architecture
from tpu_engine.models.families.multimodal import TOWERS
from tpu_engine.models.spec.config import read_config, with_defaults
from tpu_engine.models.spec.lora import factor_specs
from tpu_engine.models.spec.weight_specs import is_vision, layer_axes, weight_specs
from tpu_engine.weights.convert.hf_checkpoint import open_checkpoint
from tpu_engine.weights.peft.merge import pair_of
from tpu_engine.weights.peft.write import write_adapter
from tpu_engine.weights.sharded_model import ShardedModel

IDS = cases.example(20).tolist()
GATE_UP = {r".*\.gate_up_proj": 8}


def opened(recipe, overrides):
    pinned = checked(recipe, overrides)
    config = read_config(pinned.model.uri("config.json"))
    weights = {}
    for name, weight in open_checkpoint(pinned.model, config).items():
        weights[name] = np.zeros(weight.shape, np.float32)
        for index, part in weight.parts.items():
            weights[name][index] = part.read()
    return ShardedModel.on(cases.mesh(), pinned.recipe, config), weights


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mixtral", {}),
        ("qwen3_moe", {"use_rslora": True}),
        extra("qwen3_5_moe_text", {}),
        ("gpt_oss", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj", "router.weight"]}),
        extra("gemma4_text", {"lora_dropout": 0.1}),
        ("gemma4", {"kind": "AutoModelForImageTextToText", "idle": TOWERS}),
        ("opt 350m", {}),
        ("deepseek_v3", {}),
        ("qwen4_text", {}),
    ],
)
def test_the_adapter_is_merged_continued_and_written_as_peft_computes_it(tmp_path, reference, name, settings):
    recipe = cases.write_project(tmp_path, cases.CASES[name], reference, model={"adapter": "./adapter"})
    base, adapter, written = (str(tmp_path / folder) for folder in ("model", "adapter", "written"))
    reference("causal.make_adapter", base=base, folder=adapter, r=4, target_modules="all-linear", **settings)
    expected = reference("families.whole_model_logits", folder=base, adapter=adapter, ids=IDS)

    model, weights = opened(recipe, {"model.lora": {}})
    assert all(weights[factor].shape == spec.shape for factor, spec in model.added_specs().items())
    np.testing.assert_allclose(cases.logits(model.setup, weights, IDS), expected, rtol=0, atol=1e-4)

    (tmp_path / "source").symlink_to(base)  # A converted model keeps its tokenizer there.
    write_adapter(model, weights, str(tmp_path), written)
    in_peft = reference("families.automatic_logits", adapter=written, ids=IDS, loader="AutoPeftModelForCausalLM")
    np.testing.assert_allclose(in_peft, expected, rtol=0, atol=1e-4)

    for folder in (adapter, written):
        _, merged = opened(recipe, {"model.adapter": folder})
        assert_same(merged, merged_by_hand(weights, model.setup.lora_scale), atol=1e-5)


def test_every_matrix_of_a_text_model_can_be_adapted_but_its_tables_and_what_peft_refuses():
    left_out = ("embed.weight", "head.weight", "positions.weight", "distances.weight", "mamba_out.weight")
    for name, config in cases.CASES.items():
        arch = architecture(with_defaults(config, name))
        factors = factor_specs(arch)
        for weight, spec in weight_specs(arch).items():
            is_matrix = weight.endswith(".weight") and len(layer_axes(weight, len(spec.shape))) == 2
            if is_matrix and not weight.endswith(left_out) and not is_vision(weight):
                assert weight.replace(".weight", ".lora_A") in factors, name


def merged_by_hand(weights, scale):
    merged = {name: x for name, x in weights.items() if "lora_" not in name}
    for name in merged:
        if pair := pair_of(name, weights):
            merged[name] = merged[name] + scale * pair[1] @ pair[0]
    return merged


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"alpha_pattern": GATE_UP}, "alpha_pattern = .* is not supported"),
        ({"rank_pattern": GATE_UP | {"q_proj": 2}, "target_parameters": ["gate_up_proj"]}, "rank_pattern = "),
        ({"target_parameters": ["c_proj.weight"]}, "target_parameters = .* is not supported"),
    ],
)
def test_other_patterns_and_parameters_are_refused(tmp_path, settings, message):
    recipe = tiny.write_project(tmp_path, model={"adapter": "./adapter"})
    test_adapters.write_adapter(tmp_path / "adapter", tmp_path / "model", **settings)
    with pytest.raises(BadInput, match=message):
        checked(recipe)


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"gate_up_rank": 4}, "model.lora.gate_up_rank: .* lacks `experts`"),
        ({"targets": ["router"], "dropout": 0.1}, "model.lora.dropout: .* routers"),
    ],
)
def test_settings_that_peft_could_not_follow_are_refused(tmp_path, lora, message):
    recipe = tiny.write_project(tmp_path, model={"lora": lora})
    (tmp_path / "model/config.json").write_text(json.dumps(cases.CASES["mixtral"]))
    with pytest.raises(BadInput, match=message):
        checked(recipe)
