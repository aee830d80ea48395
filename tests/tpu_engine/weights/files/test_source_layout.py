"""An export holds what its source did, under the same names, and a quantized source is expanded."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.engine import Engine, assert_same, tensors
from tests.tpu_engine.models import cases
from tpu_engine.errors import BadInput
from tpu_engine.models.families import architecture
from tpu_engine.models.spec.config import with_defaults

IDS = cases.example(60).tolist()
TRAIN = {"steps": 2, "learning_rate": 0.02, "schedule": "constant"}
DECAY = "model.language_model.layers.0.linear_attn.A_log"


def is_carried(name):
    return not name.startswith(("model.language_model.", "lm_head."))


@pytest.mark.full
def test_towers_fused_experts_and_exact_vectors_reach_the_export(tmp_path, reference):
    config = cases.shallow("qwen3_5_moe")
    sections = {"model": {"lora": {"rank": 2}}, "train": TRAIN, "export": {"dtype": "bfloat16", "shard_gb": 1e-4}}
    recipe, source = cases.write_project(tmp_path, config, **sections), tmp_path / "model"
    reference("families.write", folder=str(source), config=config, dtype="bfloat16", save_original_format=False)
    before = tensors(source)
    before |= {name: np.float32(x) + 1e-4 for name, x in before.items() if name.endswith("A_log")}
    before |= {"mtp.fc.weight": np.ones((32, 64), np.float16), "mtp.step": np.array(7)}
    save_file(before, source / "model.safetensors", {"format": "pt"})

    engine = Engine(recipe, devices=2)
    engine.run("train", "export")
    after = tensors(f"{engine.dir}/model")
    assert {name: (x.shape, x.dtype) for name, x in after.items()} == {n: (x.shape, x.dtype) for n, x in before.items()}
    unchanged = {name for name in before if before[name].tobytes() == after[name].tobytes()}
    assert {DECAY, "model.language_model.layers.1.mlp.experts.gate_up_proj", *filter(is_carried, before)} <= unchanged
    assert "model.language_model.layers.0.linear_attn.in_proj_qkv.weight" not in unchanged
    found = cases.logits(*cases.read_model(f"{engine.dir}/model"), IDS)
    np.testing.assert_allclose(found, reference("families.logits", folder=f"{engine.dir}/model", ids=IDS), atol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize(("name", "method"), [("qwen3_moe", "fp8"), ("gpt_oss", "mxfp4")])
def test_a_quantized_checkpoint_is_expanded_as_transformers_does(tmp_path, reference, name, method):
    sections = {"model": {"lora": {"rank": 2, "targets": ["q_proj", "experts"]}}, "train": TRAIN}
    recipe, source = cases.write_project(tmp_path, cases.CASES[name], **sections), str(tmp_path / "model")
    reference("families.write", folder=source, config=cases.CASES[name], dtype="bfloat16")
    reference("families.quantize", folder=source, method=method)
    reference("families.write_expanded", folder=source, out=str(tmp_path / "expanded"))
    assert_same(cases.read_model(source)[1], cases.read_model(tmp_path / "expanded")[1])

    engine = Engine(recipe)
    engine.run("train", "export")
    with open(f"{engine.dir}/model/config.json") as file:
        assert "quantization_config" not in json.load(file)
    found = cases.logits(*cases.read_model(f"{engine.dir}/model"), IDS)
    np.testing.assert_allclose(found, reference("families.logits", folder=f"{engine.dir}/model", ids=IDS), atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, "'awq'.*use the model that this one was made from"),
        ({"model_type": "qwen3_next"}, "the nearest in name is qwen3.*These are supported: .*falcon, gemma2"),
    ],
)
def test_a_model_that_is_not_read_gets_a_way_on(changes, message):
    with pytest.raises(BadInput, match=message):
        architecture(with_defaults(cases.CASES["llama"] | changes, "a test"))
