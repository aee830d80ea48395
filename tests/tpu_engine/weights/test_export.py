import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tests import tiny
from tests.engine import Engine, tensors
from tpu_engine.errors import PodtuneError
from tpu_engine.weights import saving


def test_the_export_keeps_the_sources_settings_and_has_new_weights(tmp_path):
    recipe = tiny.write_project(tmp_path, export={"shard_gb": 4e-5})
    scaling = {"rope_type": "linear", "factor": 2.0}
    source = tiny.write_model(tmp_path / "model", rope_scaling=scaling, tie_word_embeddings=False, custom_key=[1])
    engine = Engine(recipe)
    scores, result, folder = engine.run("train", "evaluate"), engine.run("export"), Path(engine.dir, "model")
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


@pytest.mark.parametrize(
    ("tolerance", "asked", "written"),
    [(0.01, "auto", "bfloat16"), (1e-9, "auto", "float32"), (1e-9, "float16", "float16")],
)
def test_auto_keeps_the_sources_type_unless_rounding_costs_too_much(tmp_path, monkeypatch, tolerance, asked, written):
    monkeypatch.setattr("tpu_engine.weights.export.ROUNDING_TOLERANCE", tolerance)
    recipe = tiny.write_project(tmp_path, export={"dtype": asked})
    tiny.write_model(tmp_path / "model", dtype=ml_dtypes.bfloat16)
    result = (engine := Engine(recipe)).run("train", "export")
    assert {x.dtype.name for x in tensors(f"{engine.dir}/model").values()} == {result["dtype"]} == {written}
    assert json.loads(Path(engine.dir, "model/config.json").read_text())["torch_dtype"] == written
    assert ("note" in result) == (tolerance < 0.01)


def test_an_export_that_differs_from_the_trainer_is_not_accepted(tmp_path, monkeypatch):
    def save_wrongly(found, *arguments, save=saving.save_file, **options):
        save(found | {"model.norm.weight": found["model.norm.weight"] * np.float32(1.0001)}, *arguments, **options)

    monkeypatch.setattr(saving, "save_file", save_wrongly)
    engine = Engine(tiny.write_project(tmp_path))
    with pytest.raises(PodtuneError, match="not the trained weights"):
        engine.run("train", "export")
    assert not Path(engine.dir, "stages/export.json").exists()
