"""Checkpoints as input: training on from one, and loading one."""

import shutil

import jax
import pytest

from tests import tiny
from tests.engine import Engine, assert_same
from tpu_engine.errors import BadInput
from tpu_engine.inference import load
from tpu_engine.storage import exports, store
from tpu_engine.training.checkpoints import read_item

EPOCHS = {
    "train.steps": None,
    "train.epochs": 1,
    "train.warmup_steps": 0,
    "train.schedule": "constant",
    "train.save_every": 500,
}
LORA = {"model.lora": {"rank": 2, "dropout": 0.3}}


def final_weights(engine):
    step = engine.run("train")["final_step"]
    return jax.device_get(read_item(f"{engine.dir}/checkpoints", step, "weights", engine.model().trained()))


@pytest.mark.full
@pytest.mark.parametrize("settings", [{"train.shuffle": False}, LORA], ids=["unshuffled", "shuffled with dropout"])
def test_one_epoch_and_then_one_more_equals_two(tmp_path, settings):
    recipe, settings = tiny.write_project(tmp_path), EPOCHS | settings
    both, first = Engine(recipe, settings | {"train.epochs": 2}), Engine(recipe, settings)
    expected, steps = final_weights(both), first.run("train")["steps"]
    second = Engine(recipe, settings | {"train.start_from": first.dir, "train.save_every": 1})
    assert_same(final_weights(second), expected)
    assert first.metrics() + second.metrics() == both.metrics()

    # Once it has a checkpoint of its own, it resumes without the one that it started from.
    shutil.rmtree(f"{first.dir}/checkpoints")
    shutil.rmtree(f"{second.dir}/checkpoints/{steps}")
    shutil.rmtree(f"{second.dir}/stages")
    again = Engine(recipe, settings | {"train.start_from": f"{first.dir}/checkpoints/{steps}"})
    assert again.dir == second.dir
    assert_same(final_weights(again), expected)
    assert f"{first.dir}/checkpoints/{steps}" in again.train_job.inputs()


@pytest.fixture(scope="module")
def lora_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora_run")
    tiny.write_model(folder / "other", seed=1)
    (folder / "chat.jinja").write_text("Hello " + tiny.TEMPLATE)
    recipe = tiny.write_project(folder, model={"lora": {"rank": 2}}, data={"chat_template": "chat.jinja"})
    engine = Engine(recipe)
    engine.run("train", "export")
    return recipe, engine


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model.lora.alpha": 8}, "that run has model.lora"),
        ({"model.lora": None}, "make the run model.source"),
        ({"train.optimizer": "lion"}, "train.optimizer: adamw, and this recipe has lion"),
        ({"model.source": "{store}/../other"}, "another model"),
        ({"train.start_from": "{run}/checkpoints/2"}, "no checkpoint of step 2; it keeps 4, 6"),
        ({"train.start_from": "{store}/runs/tiny"}, "neither a run's folder"),
        ({"train.start_from": None, "model.source": "{run}/checkpoints/4"}, "podtune export --step 4"),
        ({"train.warmup_steps": 1, "train.warmup_ratio": 0.1}, "not both"),
    ],
)
def test_a_start_that_does_not_suit_is_refused(lora_run, changes, cause):
    recipe, engine = lora_run
    places = {"run": engine.dir, "store": engine.recipe.store}
    changes = {key: value.format(**places) if isinstance(value, str) else value for key, value in changes.items()}
    with pytest.raises(BadInput, match=cause):
        Engine(recipe, {"train.start_from": engine.dir} | changes)


def test_a_checkpoint_answers_as_its_export_does(lora_run):
    _, engine = lora_run
    kept, exported = load(f"{engine.dir}/checkpoints/6"), load(engine.dir)
    assert kept.encode("1 red") == exported.encode("1 red") and kept.stop_ids == exported.stop_ids
    answers = [model.generate("1 red", max_new_tokens=12) for model in (kept, exported)]
    assert answers[0] == answers[1]
    earlier = load(f"{engine.dir}/checkpoints/4").weights
    assert any((earlier[name] != kept.weights[name]).any() for name in earlier)
    with pytest.raises(BadInput, match="it keeps 4, 6"):
        load(f"{engine.dir}/checkpoints/5")


def test_a_name_with_no_champion_stands_for_its_newest_completed_run(lora_run, tmp_path):
    home = f"{tmp_path}/runs/bot"
    for name, created, status in [("b", "1", "completed"), ("a", "2", "completed"), ("c", "3", "rejected")]:
        shutil.copytree(lora_run[1].dir, f"{home}/{name}")
        store.write_json(f"{home}/{name}/lineage.json", {"format": 1, "created": created, "uses": []})
        store.write_json(f"{home}/{name}/result.json", {"status": status})
    assert exports.champion_or_newest(home) == f"{home}/a"
    assert load(home).encode("1 red")
    for name in "ab":
        store.remove(f"{home}/{name}/result.json")
    with pytest.raises(BadInput, match="no champion and no completed run"):
        load(home)
