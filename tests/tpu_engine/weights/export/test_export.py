import json
from pathlib import Path

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from tests import tiny
from tests.engine import Engine, tensors
from tpu_engine.errors import PodtuneError
from tpu_engine.storage import records
from tpu_engine.weights.export import read_back, tensor_files
from tpu_engine.weights.export.write import ExampleLosses, kept_share
from tpu_engine.weights.peft import merge
from tpu_engine.weights.sharded_model import ShardedModel


def test_the_export_keeps_the_sources_settings_and_has_new_weights(tmp_path):
    recipe = tiny.write_project(tmp_path, export={"shard_gb": 4e-5})
    scaling = {"rope_type": "linear", "factor": 2.0}
    source = tiny.write_model(tmp_path / "model", rope_scaling=scaling, tie_word_embeddings=False, custom_key=[1])
    engine = Engine(recipe)
    result, scores, folder = engine.run("train", "export"), engine.run("evaluate"), Path(engine.dir, "model")
    assert result["reloaded_loss"] == pytest.approx(scores["tuned"]["loss"], abs=1e-5)
    for name in ("config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json"):
        assert json.loads((folder / name).read_text()) == json.loads((source / name).read_text())
    before, after = tensors(source), tensors(folder)
    assert (
        before.keys()
        == after.keys()
        == json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].keys()
    )
    assert not any(np.array_equal(before[name], after[name]) for name in before)


def test_a_recipes_template_and_its_stop_token_ship_with_the_model(tmp_path):
    template = (
        tiny.TEMPLATE.replace("<|im_end|>", "<|im_start|>")
        .replace("<|im_start|>{{", "{{")
        .replace("<|im_start|>a", "a")
    )
    (tmp_path / "chat.jinja").write_text(template)
    (engine := Engine(tiny.write_project(tmp_path, data={"chat_template": "chat.jinja"}))).run("train", "export")
    assert Path(engine.dir, "model/chat_template.jinja").read_text() == template
    assert json.loads(Path(engine.dir, "model/generation_config.json").read_text())["eos_token_id"] == [2, 0, 1]


@pytest.mark.full
@pytest.mark.parametrize(
    ("rate", "asked", "written", "is_noted"),
    [
        (0.01, "auto", "bfloat16", False),
        (0.0, "auto", "bfloat16", False),
        (1e-6, "auto", "float32", True),
        (1e-6, "float16", "float16", True),
    ],
)
def test_auto_keeps_the_sources_type_unless_rounding_costs_too_much(tmp_path, rate, asked, written, is_noted):
    recipe = tiny.write_project(tmp_path, export={"dtype": asked}, train={"learning_rate": rate}, data={"eval": []})
    tiny.write_model(tmp_path / "model", dtype=ml_dtypes.bfloat16)
    result = (engine := Engine(recipe)).run("train", "export")
    assert {x.dtype.name for x in tensors(f"{engine.dir}/model").values()} == {result["dtype"]} == {written}
    assert json.loads(Path(engine.dir, "model/config.json").read_text())["torch_dtype"] == written
    assert ("note" in result) == is_noted
    assert (result["kept"] >= 0.9) == (asked == "auto")


def test_a_change_that_is_no_gain_counts_as_a_change():
    start, trained = (ExampleLosses(np.array(losses), np.ones(2)) for losses in ([2.0, 2.0], [1.0, 3.0]))
    assert kept_share(start, trained, start) == 0
    assert kept_share(start, trained, trained) == 1
    assert kept_share(start, trained, ExampleLosses(np.array([1.2, 2.8]), np.ones(2))) == pytest.approx(0.8)


@pytest.mark.full
def test_the_scores_are_those_of_the_exported_files(tmp_path):
    recipe = tiny.write_alignment(tmp_path, "dpo", train={"learning_rate": 1e-6, "steps": 2})
    tiny.write_model(tmp_path / "model", dtype=ml_dtypes.bfloat16)
    kept = Engine(recipe).run("train", "export", "evaluate")["tuned"]
    rounded = Engine(recipe, {"export.dtype": "bfloat16"}).run("export", "evaluate")["tuned"]
    assert kept["accuracy"] > 0.9 and kept["loss"] < np.log(2) - 1e-4
    assert rounded["accuracy"] < 0.7 and rounded["loss"] == pytest.approx(np.log(2), abs=2e-5)


def test_a_large_gap_is_an_error_in_a_16_bit_type_too(tmp_path, monkeypatch):
    def merge_coarsely(*arguments, merge=merge.merge):
        return {name: x.round() for name, x in merge(*arguments).items()}

    monkeypatch.setattr(merge, "merge", merge_coarsely)
    with pytest.raises(PodtuneError, match="the bfloat16 export's loss is"):
        Engine(tiny.write_project(tmp_path, export={"dtype": "bfloat16"})).run("train", "export")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.full
def test_a_wrong_merge_is_not_accepted(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(merge, "merge", lambda weights, scale, *rest, real=merge.merge: real(weights, 7, *rest))
    engine = Engine(tiny.write_project(tmp_path, model={"lora": {"rank": 4}}, export={"dtype": dtype}))
    with pytest.raises(PodtuneError, match="not the base plus the trained LoRA update"):
        engine.run("train", "export")


@pytest.mark.full
@pytest.mark.parametrize("change", [lambda x: x * np.float32(1.0001), lambda x: x.T.copy()])
def test_an_export_that_differs_from_the_trainer_is_not_accepted(tmp_path, monkeypatch, change):
    def save_wrongly(array, as_bytes=tensor_files.as_bytes):
        return as_bytes(change(array) if array.shape == (32, 32) else array)

    monkeypatch.setattr(tensor_files, "as_bytes", save_wrongly)
    engine = Engine(tiny.write_project(tmp_path))
    with pytest.raises(PodtuneError, match="not the trained weights"):
        engine.run("train", "export")
    assert not Path(engine.dir, "stages/export.json").exists()
    monkeypatch.undo()
    result = engine.run("export")  # It does not resume from the wrong file.
    assert result["reloaded_loss"] == result["trainer_loss"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_right_merge_passes_even_if_its_update_dwarfs_the_base(dtype):
    rng = np.random.default_rng(0)
    shapes = {"q.weight": (64, 32, 32), "q.lora_A": (64, 1, 32), "q.lora_B": (64, 32, 1)}
    weights = {name: jnp.asarray(rng.standard_normal(shape, np.float32)) for name, shape in shapes.items()}
    probes = merge.probe_adapted(weights, 100)
    merged = merge.merge(weights, 100, dtype)
    merge.check_merged(merged, probes)
    with pytest.raises(PodtuneError, match="not the base plus"):
        merge.check_merged({"q.weight": merged["q.weight"].swapaxes(1, 2)}, probes)


@pytest.fixture
def no_room(monkeypatch):
    """Devices that cannot hold the model in float32."""

    def refuse(*arguments):
        raise MemoryError

    def merge_to_16_bits(weights, scale, dtype, *rest, merge=merge.merge):
        return refuse() if dtype == "float32" else merge(weights, scale, dtype, *rest)

    monkeypatch.setattr(ShardedModel, "has_room_for_float32", lambda model: False)
    monkeypatch.setattr(merge, "merge", merge_to_16_bits)
    monkeypatch.setattr(read_back, "read_model", refuse)


def small_gain(folder):
    train = {"learning_rate": 1e-6, "batch_size": 4, "steps": 2}
    recipe = tiny.write_project(folder, model={"lora": {"rank": 4, "alpha": 8}}, train=train)
    tiny.write_model(folder / "model", dtype=ml_dtypes.bfloat16)
    return recipe


@pytest.mark.full
def test_auto_keeps_the_gain_where_float32_does_not_fit_the_devices(tmp_path, no_room):
    result = (engine := Engine(small_gain(tmp_path), devices=2)).run("train", "export")
    assert result["dtype"] == "float32" and result["kept"] == 1
    base, adapter, exported = map(tensors, (tmp_path / "model", f"{engine.dir}/adapter", f"{engine.dir}/model"))
    assert exported.keys() == base.keys()
    for name, weight in base.items():
        update = 0
        if "_proj" in name:
            lora_a, lora_b = (adapter[f"base_model.model.{name[:-7]}.lora_{factor}.weight"] for factor in "AB")
            update = 2 * lora_b @ lora_a
            assert not np.array_equal(exported[name], weight)
        np.testing.assert_array_equal(exported[name], weight.astype(np.float32) + update, err_msg=name)


@pytest.mark.full
@pytest.mark.parametrize("shape", [(32, 32), (32,)])
def test_a_wrong_tensor_is_not_accepted_a_layer_at_a_time_either(tmp_path, no_room, monkeypatch, shape):
    def save_wrongly(array, as_bytes=tensor_files.as_bytes):
        return as_bytes(array * np.float32(1.001) if array.shape == shape else array)

    monkeypatch.setattr(tensor_files, "as_bytes", save_wrongly)
    engine = Engine(small_gain(tmp_path), devices=2)
    with pytest.raises(PodtuneError, match="is not the trained weight"):
        engine.run("train", "export")


@pytest.mark.full
def test_a_stored_auto_export_that_lost_its_gain_is_not_done(tmp_path):
    (engine := Engine(small_gain(tmp_path), devices=2)).run("train", "export")
    assert engine.job("export").finished()["note"]
    record = records.load_record(engine.dir, "export")
    record.result["dtype"] = "bfloat16"
    records.save_record(engine.dir, "export", record)
    assert engine.job("export").finished() is None
