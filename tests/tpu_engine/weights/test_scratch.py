"""Starting from a config and a tokenizer."""

import math

import numpy as np
import pytest

from tests import tiny
from tests.engine import Engine, assert_same, tensors
from tests.marks import extra
from tests.tpu_engine.models import cases
from tpu_engine.errors import Stopped
from tpu_engine.worker import handlers


def write_project(folder, model_type, **config):
    """The source is a tokenizer alone."""
    model = {"from_scratch": True, "config": {"model_type": model_type, **config}}
    recipe = tiny.write_project(folder, model=model, evaluate={"prompts": ["1 red"], "max_new_tokens": 4})
    for name in ("model.safetensors", "config.json", "generation_config.json"):
        (folder / "model" / name).unlink()
    return recipe


@pytest.mark.full
@pytest.mark.parametrize("preset", cases.PRESETS)
def test_a_preset_trains_resumes_samples_and_reloads(tmp_path, preset):
    recipe = write_project(tmp_path, preset, **cases.SIZES)
    (unbroken := Engine(recipe, {"name": "unbroken"})).run("train", "export")
    with pytest.raises(Stopped):
        Engine(recipe, {"train.time_limit": 1e-6}).run("train")
    engine = Engine(recipe)
    assert engine.run("train")["resumed_from"] == 1
    scores = engine.run("export", "evaluate")
    assert_same(tensors(f"{engine.dir}/model"), tensors(f"{unbroken.dir}/model"))
    assert scores["base"]["loss"] == pytest.approx(math.log(259), abs=0.1)
    assert scores["tuned"]["loss"] < scores["base"]["loss"] - 1

    again = Engine(recipe, {"model": {"source": f"{engine.dir}/model"}})
    reloaded = handlers.run(again.job("evaluate").model_copy(update={"run_dir": ""}), again.devices)["base"]
    assert (reloaded["loss"], reloaded["answers"]) == (scores["tuned"]["loss"], scores["tuned"]["answers"])


def test_the_start_follows_the_seed_and_not_the_mesh(tmp_path):
    recipe = write_project(tmp_path, "lt", **cases.SIZES)
    start = Engine(recipe).start_weights()
    assert_same(Engine(recipe, devices=4).start_weights(), start, atol=1e-7)
    assert not np.array_equal(Engine(recipe, {"seed": 1}).start_weights()["head.weight"], start["head.weight"])
    assert not any(x.weak_type for x in start.values())  # The second step would compile again.
    assert np.std(start["layers.up.weight"]) == pytest.approx(0.02, rel=0.05)


@pytest.mark.full
@pytest.mark.parametrize("preset", cases.PRESETS)
def test_a_preset_is_what_its_description_says(preset, reference):
    setup, weights = cases.random_model(cases.FAMILIES[preset])
    ids = cases.example(20).tolist()
    expected = reference(f"presets.{preset}", weights=weights, ids=ids, heads=4)
    np.testing.assert_allclose(cases.logits(setup, weights, ids), expected, rtol=0, atol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("name", [extra("gemma2"), "t5", "qwen3_5_text"])
def test_a_known_family_from_scratch_loads_in_transformers(tmp_path, reference, name):
    if name != "gemma2":  # Its source is a config, as any family's may be.
        config = cases.FAMILIES[name] if name == "t5" else cases.shallow(name)
        recipe = cases.write_project(tmp_path, config, model={"from_scratch": True})
    else:
        recipe = write_project(tmp_path, name, **cases.SIZES, intermediate_size=48, head_dim=8)
    (engine := Engine(recipe)).run("train", "export")
    assert engine.metrics()[0] < 7 and engine.metrics()[-1] < engine.metrics()[0] - 0.5
    folder, ids = f"{engine.dir}/model", cases.example(20).tolist()
    expected = reference("families.logits", folder=folder, ids=ids)
    np.testing.assert_allclose(cases.logits(*cases.read_model(folder), ids), expected, rtol=0, atol=1e-4)
