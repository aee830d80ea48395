"""A run's adapter is used only on the base that it was trained on, as that base was configured."""

import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tasks.release import upload
from tests import tiny
from tests.engine import Engine, assert_same
from tests.tpu_engine.weights.peft.test_adapters import checked
from tpu_engine.errors import BadInput
from tpu_engine.inference import load
from tpu_engine.recipe.schema import Model
from tpu_engine.storage import exports
from tpu_engine.weights.export import read_back
from tpu_engine.weights.peft.write import write_adapter

TRAIN = {"steps": 1, "batch_size": 4, "learning_rate": 0.01, "schedule": "constant", "warmup_steps": 0}


@pytest.mark.full
def test_a_runs_adapter_is_refused_on_other_weights_and_on_its_own_merged_model(tmp_path):
    recipe = tiny.write_project(tmp_path, model={"lora": {"rank": 4}}, train=TRAIN, export={"dtype": "bfloat16"})
    (engine := Engine(recipe)).run("train", "export")
    published = shutil.copytree(f"{engine.dir}/model", tmp_path / "published")
    shutil.copytree(f"{engine.dir}/adapter", published / "adapter")
    (published / "README.md").write_text("---\ntags:\n- podtune\n---\n")
    copy = tiny.write_model(tmp_path / "copy", dtype=ml_dtypes.bfloat16)
    other = tiny.write_model(tmp_path / "other", seed=1)

    for adapter in (engine.dir, f"{engine.dir}/adapter", published, published / "adapter"):
        for lora in (None, {}):
            settings = {"model.adapter": str(adapter), "model.lora": lora}
            assert checked(recipe, settings | {"model.source": str(copy)}).model.adapter
            with pytest.raises(BadInput, match="was trained on other weights"):
                checked(recipe, settings | {"model.source": str(other)})
            with pytest.raises(BadInput, match="merged in already"):
                checked(recipe, settings | {"model.source": engine.dir})
    with pytest.raises(BadInput, match="merged in already"):
        load(published, adapter=published)
    tiny.write_model(tmp_path / "model", seed=1)
    with pytest.raises(BadInput, match="was trained on other weights"):
        load(f"{engine.dir}/adapter")


@pytest.mark.parametrize(
    ("config", "folder"),
    [
        ({"attn_pdrop": 0, "text_config": {"router_aux_loss_coef": 0}, "tie_word_embeddings": False}, "adapter"),
        ({"text_config": {"attention_dropout": 0, "sliding_window": 8}}, "pairs"),
    ],
)
def test_changes_that_only_training_sees_leave_the_adapter_as_it_is(config, folder):
    assert exports.lora_folder(Model(source="some/model", lora={}, config=config)) == folder


@pytest.mark.full
def test_no_adapter_is_written_for_a_base_with_another_config(tmp_path):
    settings = {"lora": {"rank": 4}, "config": {"rms_norm_eps": 0.5}}
    recipe = tiny.write_project(tmp_path, model=settings, train=TRAIN)
    (engine := Engine(recipe)).run("train", "export")
    assert not list(Path(engine.dir).rglob("adapter_config.json"))
    contents = upload.contents_of(engine.dir, *exports.verified_export(engine.dir))
    assert [blob.name for blob in contents.weights] == ["model.safetensors"]
    with pytest.raises(BadInput, match="has exported no adapter"):
        load(tmp_path / "model", adapter=engine.dir)

    # Scoring in 16 bits needs the pairs apart from the base.
    model = Engine(recipe, {"model.dtype": "bfloat16"}).model()
    weights = read_back.read_for_scoring(model, engine.converted, engine.dir)
    assert np.any(weights["layers.q.lora_B"])

    # An earlier release did write the adapter. It is read under its run's config.
    write_adapter(model, weights, engine.converted, f"{engine.dir}/adapter")
    adapted, merged = load(f"{engine.dir}/adapter"), load(engine.dir)
    assert adapted.setup.arch == merged.setup.arch
    assert_same(adapted.weights, merged.weights, atol=1e-6)
