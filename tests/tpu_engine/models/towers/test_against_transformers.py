"""Each family's tower gives what transformers computes, from the data file to the export."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests import images
from tests.engine import Engine, assert_same, tensors, whole_gradient
from tests.marks import extra_for
from tests.tpu_engine.models import cases
from tpu_engine.data.rows import Rows
from tpu_engine.generation.sampler import generate
from tpu_engine.generation.sequences import Sampling
from tpu_engine.inference import load
from tpu_engine.methods.forward import run_model
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.spec.weight_specs import constants

pytestmark = pytest.mark.full


def logits_by_example(setup, weights, rows):
    def compute(weights, batch):
        return (model := Decoder(setup, weights)).head(run_model(model, batch, None)[0])

    batch = rows.take(range(len(rows)), rows.width)
    found = np.asarray(jax.jit(compute)(weights, batch))
    masks = [
        (row, segments == s) for row, segments in enumerate(batch["segments"]) for s in range(1, segments.max() + 1)
    ]
    return {tuple(batch["ids"][row][mask].tolist()): found[row][mask] for row, mask in masks}


def assert_logits(found, expected):
    assert found.keys() == {tuple(ids) for ids, _ in expected}
    for ids, logits in expected:
        np.testing.assert_allclose(found[tuple(ids)], logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", extra_for(["qwen3_vl", "qwen3_5_moe", "qwen4"], images.CONFIGS))
def test_packed_rows_give_transformers_logits_gradients_and_answers(tmp_path, reference, name):
    recipe = images.write_project(tmp_path, name, reference, model={"vision": "trained"}, data={"packing": True})
    source, talks = str(tmp_path / "model"), images.conversations(tmp_path)
    engine = Engine(recipe, {"model.config": {"text_config": {"router_aux_loss_coef": 0.0}}} if "moe" in name else {})
    rows = Rows(engine.data.train)
    assert len(rows) == 1
    setup, weights = engine.model().setup, engine.start_weights()
    assert_logits(
        logits_by_example(setup, weights, rows), reference("vision.logits", folder=source, conversations=talks)
    )

    reference("vision.write_gradients", folder=source, conversations=talks, out=str(tmp_path / "gradients"))
    _, expected = cases.read_model(tmp_path / "gradients", has_images=True)
    _, found = whole_gradient(engine, noise=0)
    assert found.keys() == expected.keys() - constants(setup.arch)
    for weight, gradient in found.items():
        tolerance = 1e-3 * np.abs(expected[weight]).max() + 1e-7
        np.testing.assert_allclose(gradient, expected[weight], rtol=0, atol=tolerance, err_msg=weight)

    model, prompts = load(source), [talk[:1] for talk in talks]
    encoded = [model._encode_with_images(prompt, None) for prompt in prompts]
    answers = generate(model.setup, model.weights, encoded, Sampling(6, model.stop_ids))
    assert [each.ids for each in answers] == reference("vision.greedy", folder=source, conversations=prompts, most=6)


@pytest.mark.parametrize("name", extra_for(images.CONFIGS.keys() - {"qwen3_vl_moe", "gemma4"}, images.CONFIGS))
def test_the_export_and_the_adapter_of_a_trained_tower_load_in_transformers_and_peft(tmp_path, reference, name):
    model = {"vision": "trained", "lora": {"rank": 2, "alpha": 3}}
    recipe = images.write_project(tmp_path, name, reference, model=model, train={"steps": 1, "learning_rate": 0.05})
    if name == "qwen3_vl_moe":
        transpose_experts(tmp_path / "model/model.safetensors")
    (engine := Engine(recipe, devices=2)).run("train", "export")
    source, exported, talks = str(tmp_path / "model"), f"{engine.dir}/model", images.conversations(tmp_path)
    before, after = tensors(source), tensors(exported)
    assert {key: x.shape for key, x in before.items()} == {key: x.shape for key, x in after.items()}
    changed = [key for key in before if not np.array_equal(before[key], after[key])]
    assert any("vis" in key for key in changed) and not any("experts" in key for key in changed)

    found = logits_by_example(*cases.read_model(exported, has_images=True), Rows(engine.data.train))
    assert_logits(found, reference("vision.logits", folder=exported, conversations=talks))
    assert_logits(
        found, reference("vision.logits", folder=source, conversations=talks, adapter=f"{engine.dir}/adapter")
    )
    if name != "qwen2_5_vl":
        assert_same(
            *(jax.device_get(each.weights) for each in (load(exported), load(source, adapter=engine.dir))), 1e-6
        )


def transpose_experts(file):
    """Save the experts as Qwen's own files have them."""
    stored = load_file(file)
    for name in [name for name in stored if ".experts." in name and stored[name].shape[1:] in ((24, 32), (32, 12))]:
        stored[name] = stored[name].swapaxes(1, 2).copy()
    assert stored["model.language_model.layers.0.mlp.experts.gate_up_proj"].shape == (4, 32, 24)
    save_file(stored, file, {"format": "pt"})


@pytest.mark.parametrize("name", ["gemma3", "gemma4 two-way", "qwen2_5_vl"])
def test_the_fused_kernel_gives_the_plain_logits(tmp_path, name):
    engine = Engine(images.write_project(tmp_path, name, data={"packing": True}))
    setup, weights, rows = engine.model().setup, engine.start_weights(), Rows(engine.data.train)
    found = logits_by_example(replace(setup, attention="splash", block_limit=128), weights, rows)
    assert_logits(found, list(logits_by_example(setup, weights, rows).items()))
