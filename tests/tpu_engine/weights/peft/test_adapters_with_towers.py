"""Adapters of checkpoints that hold towers, on their way to PEFT and from it."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests import tiny
from tests.engine import assert_same, tensors
from tests.marks import extra
from tests.tpu_engine.models import cases
from tests.tpu_engine.weights.peft.test_adapters import TABLES, checked
from tpu_engine.errors import BadInput
from tpu_engine.models.spec.config import read_config
from tpu_engine.recipe import load_recipe
from tpu_engine.weights.convert.hf_checkpoint import open_with_format
from tpu_engine.weights.peft.write import write_adapter
from tpu_engine.weights.sharded_model import ShardedModel

IDS = cases.example(20).tolist()
IN_TOWER = "vision_tower.transformer.layers.0.attention.q_proj"


def read(pinned):
    """The weights, and the tensors that an export carries over."""
    weights, source_format = open_with_format(pinned.model, read_config(pinned.model.uri("config.json")))
    parts = {(name, index): part.read() for name, weight in weights.items() for index, part in weight.parts.items()}
    return parts, {name: tensor.read() for name, tensor in source_format.carried.items()}


def write_pairs(folder, modules, trained):
    """An adapter of scale 2 on 32 x 32 matrices. B is zero but in the modules that `trained` names."""
    folder.mkdir(exist_ok=True)
    pairs = {}
    for module in modules:
        pairs[f"base_model.model.{module}.lora_A.weight"] = np.ones((4, 32), np.float32)
        pairs[f"base_model.model.{module}.lora_B.weight"] = np.full((32, 4), module in trained, np.float32)
    save_file(pairs, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8}))


def test_pairs_on_a_tower_change_nothing_until_they_are_trained(tmp_path):
    recipe = tiny.write_project(tmp_path, model={"adapter": "./adapter"})
    file = tmp_path / "model/model.safetensors"
    text = tiny.CONFIG | {"model_type": "mistral", "head_dim": 4}
    file.with_name("config.json").write_text(json.dumps({"model_type": "mistral3", "text_config": text}))
    tower = {f"{IN_TOWER}.weight": np.eye(32, dtype=np.float32)}
    save_file({f"language_model.{name}": x for name, x in load_file(file).items()} | tower, file)
    in_text = [f"model.language_model.layers.{i}.self_attn.q_proj" for i in range(2)]
    everywhere = [*in_text, f"model.{IN_TOWER}"]

    for lora in ({}, None):
        write_pairs(tmp_path / "adapter", in_text, trained=in_text)
        expected, _ = read(checked(recipe, {"model.lora": lora}))
        write_pairs(tmp_path / "adapter", [*everywhere, "model.multi_modal_projector.linear_1"], trained=in_text)
        weights, carried = read(checked(recipe, {"model.lora": lora}))
        assert_same(weights | carried, expected | tower)

    write_pairs(tmp_path / "adapter", everywhere, trained=everywhere)
    weights, carried = read(checked(recipe))
    assert_same(weights | carried, expected | {name: x + 8 for name, x in tower.items()})
    with pytest.raises(BadInput, match=r"has trained model\.vision_tower.*Leave out model\.lora"):
        checked(recipe, {"model.lora": {}})


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4", "gemma3"])
def test_pefts_all_linear_adapter_is_merged_as_peft_does(tmp_path, reference, name):
    recipe = cases.write_project(tmp_path, cases.CASES[name], reference, model={"adapter": "./adapter"})
    base, adapter, merged = (str(tmp_path / folder) for folder in ("model", "adapter", "merged"))
    settings = {"kind": "AutoModelForImageTextToText", "r": 4, "target_modules": "all-linear"}
    reference("causal.make_adapter", base=base, folder=adapter, **settings)
    reference("families.write_merged", folder=base, adapter=adapter, out=merged)
    if name == "gemma4":  # Earlier releases of transformers have modules for the keys that a layer borrows.
        unused = "base_model.model.model.language_model.layers.5.self_attn.k_proj"
        pair = {f"{unused}.lora_{factor}.weight": np.ones((4, 4), np.float32) for factor in "AB"}
        save_file(tensors(adapter) | pair, f"{adapter}/adapter_model.safetensors")
    weights, carried = read(checked(recipe))
    expected, expected_carried = read(checked(recipe, {"model": {"source": merged, "adapter": None}}))
    assert_same(weights | carried, expected | expected_carried, atol=1e-5)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "lora", "loader"),
    [
        ("qwen3_5_moe", {"targets": ["all-linear", "experts"]}, "AutoPeftModelForCausalLM"),
        ("qwen3_5 tied", {"also_train": [*TABLES, "norm"]}, "AutoPeftModelForCausalLM"),
        ("gemma3", {"also_train": TABLES}, "AutoPeftModelForCausalLM"),
        ("gemma4", {}, "AutoPeftModelForCausalLM"),
        ("mistral3", {}, "AutoPeftModel"),
        ("qwen2_5_vl", {}, "AutoPeftModel"),
        extra("qwen4", {"also_train": TABLES}, "AutoPeftModelForCausalLM"),
        extra("qwen4_moe", {"targets": ["all-linear", "experts"]}, "AutoPeftModelForCausalLM"),
        extra("muse_glimmer", {}, "AutoPeftModel"),
    ],
)
def test_pefts_automatic_loader_gives_the_tuned_model(tmp_path, reference, name, lora, loader):
    path = cases.write_project(tmp_path, cases.CASES[name], reference, model={"lora": {"rank": 2} | lora})
    source, adapter = str(tmp_path / "model"), str(tmp_path / "adapter")
    (setup, weights), rng = cases.read_model(source), np.random.default_rng(0)
    model = ShardedModel.on(setup.mesh, load_recipe(path), read_config(f"{source}/config.json"))
    weights |= {key: 0.03 * rng.standard_normal(spec.shape, np.float32) for key, spec in model.added_specs().items()}
    write_adapter(model, weights, str(tmp_path), adapter)
    tuned = cases.logits(model.setup, weights, IDS)
    automatic = reference("families.automatic_logits", adapter=adapter, ids=IDS, loader=loader)
    with_towers = reference("families.whole_model_logits", folder=source, adapter=adapter, ids=IDS)
    np.testing.assert_allclose([automatic, with_towers], [tuned, tuned], rtol=0, atol=1e-4)
    if "also_train" in lora:
        as_input, _ = read(checked(path, {"model.adapter": adapter, "model.lora": None}))
        np.testing.assert_array_equal(as_input["embed.weight", ()], weights["embed.weight"])
