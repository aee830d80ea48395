"""`model.quantize`: integers in training, and the original weights in the export and its scores."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests import tiny
from tests.engine import Engine, as_floats, assert_same, tensors, whole_gradient
from tpu_engine.errors import BadInput
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.families import tensor_table
from tpu_engine.models.inputs import Tokens
from tpu_engine.models.offloaded import is_on_host
from tpu_engine.models.spec.frozen_formats import device_bytes
from tpu_engine.storage import runs
from tpu_engine.weights import checksum
from tpu_engine.weights.export import tensor_reads
from tpu_engine.weights.peft import merge
from tpu_engine.weights.sharded_model import bytes_per_device

SIZES = {"hidden_size": 128, "intermediate_size": 256}


def project(folder, integers, method="sft", **sections):
    recipe = tiny.write_alignment(folder, method, 4, model={"lora": {"rank": 4}, "quantize": integers}, **sections)
    tiny.write_model(folder / "model", **SIZES)
    return recipe


@pytest.mark.parametrize(("integers", "most_error"), [("int8", 0.008), ("int4", 0.1)])
def test_the_base_is_near_its_source_and_takes_the_planned_memory(tmp_path, integers, most_error):
    engine = Engine(project(tmp_path, integers))
    model, source = engine.model(), tensors(tmp_path / "model")
    frozen = model.load_frozen(engine.converted)
    for name, tensor in tensor_table(model.config).items():
        error = np.linalg.norm(as_floats(frozen[tensor.weight])[tensor.at] - source[name]) / np.linalg.norm(
            source[name]
        )
        assert (most_error / 3 < error < most_error) if "proj" in name else error == 0, name
    assert bytes_per_device(frozen) == pytest.approx(device_bytes(model.setup.arch, integers, 4), rel=0.01)


@pytest.mark.full
def test_a_step_on_any_mesh_is_that_of_the_rounded_model(tmp_path):
    recipe = project(tmp_path, "int4")
    layout = {"train.accumulation": 2, "train.remat": "dots", "compute.mesh": {"fsdp": 2, "tp": 2, "sp": 2}}
    engine = Engine(recipe, layout, 8)
    frozen = engine.model().load_frozen(engine.converted)
    table = tensor_table(engine.model().config)
    rounded = tiny.write_model(tmp_path / "rounded", **SIZES) / "model.safetensors"
    save_file({name: as_floats(frozen[x.weight])[x.at] for name, x in table.items()}, rounded, {"format": "pt"})
    found = whole_gradient(engine, 0.02)
    expected = whole_gradient(Engine(recipe, {"model.source": "./rounded", "model.quantize": None}), 0.02)
    assert_same(found[0] | found[1], expected[0] | expected[1], atol=1e-5)


def test_a_mesh_that_cuts_the_groups_rounds_as_one_device_does(tmp_path):
    recipe = project(tmp_path, "int8")

    def rounded(devices):
        engine = Engine(recipe, {"compute.mesh": {"fsdp": devices}}, devices)
        return {name: as_floats(x) for name, x in engine.model().load_frozen(engine.converted).items()}

    assert_same(rounded(8), rounded(1))


def test_the_layers_are_gathered_as_integers(tmp_path):
    model = Engine(project(tmp_path, "int8"), {"compute.mesh": {"fsdp": 4}}, 4).model()
    ids = np.ones((4, 16), np.int32)
    run = jax.jit(lambda weights: Decoder(model.setup, weights)(Tokens(ids, ids, ids)))
    gathered = re.findall(
        r"= (\w+)\[(?:1,)?(?:256,128|128,256)\]\S* all-gather", run.lower(model.frozen()).compile().as_text()
    )
    assert gathered == ["s8"] * 3


@pytest.mark.full
def test_the_export_is_the_original_base_with_the_adapter_and_has_its_scores(tmp_path, reference, monkeypatch):
    def on_devices_only(function, *arguments):
        assert not any(map(is_on_host, jax.tree.leaves(arguments)))  # A CPU would not mind, and a TPU would.
        return function(*arguments)

    compiled = [(merge, name) for name in ("merge_one", "merge_over", "_probe", "agrees")]
    for module, name in [*compiled, (tensor_reads, "place_rows"), (checksum, "sum_of_hashes")]:
        monkeypatch.setattr(module, name, partial(on_devices_only, getattr(module, name)))
    evaluate = {"prompts": ["1 red"], "max_new_tokens": 4, "every": 6}
    engine = Engine(project(tmp_path, "int4", evaluate=evaluate), {"compute.mesh": {"fsdp": 2}}, 2)
    scores = engine.run("train", "export", "evaluate")
    held = engine.model().unquantized().untrained()
    assert bytes_per_device(held) < 0.2 * bytes_per_device(engine.model().alongside(engine.model().config).untrained())

    examples = [example for row in engine.examples("eval") for example in row]
    loss = partial(reference, "causal.loss", examples=examples)
    base = str(tmp_path / "model")
    assert scores["base"]["loss"] == pytest.approx(loss(folder=base), abs=1e-4)
    assert scores["tuned"]["loss"] == pytest.approx(loss(folder=f"{engine.dir}/model"), abs=1e-4)
    assert scores["tuned"]["loss"] == pytest.approx(loss(folder=base, adapter=f"{engine.dir}/adapter"), abs=1e-4)
    while_quantized = runs.read_metrics(engine.dir)[-1]["eval"]["loss"]
    assert 1e-3 < abs(while_quantized - scores["tuned"]["loss"]) < 0.2


@pytest.mark.full
def test_the_reference_is_quantized_as_the_policy_is(tmp_path):
    recipe = project(tmp_path / "dpo", "int4", "dpo")
    partly_exact = {"model.lora.targets": ["q_proj"], "model.lora.also_train": ["up_proj"]}
    for changes in ({"model.quantize": None}, partly_exact):  # They share no kept scores.
        metrics, _ = whole_gradient(Engine(recipe, changes), 0)
        assert abs(metrics["chosen_reward"]) < 1e-5
    metrics, _ = whole_gradient(Engine(project(tmp_path / "grpo", "int4", "grpo", grpo={"beta": 0.1})), 0)
    assert metrics["kl"] < 1e-8 and metrics["sampler_gap"] < 1e-4


def test_it_needs_an_adapter(tmp_path):
    recipe = project(tmp_path, "int8")
    with pytest.raises(BadInput, match="needs lora"):
        Engine(recipe, {"model.lora": None})
