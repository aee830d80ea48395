"""What `auto` becomes, and that stored names do not depend on the schema's defaults."""

import math

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import tiny
from tests.engine import Engine
from tpu_engine.methods.distill.settings import Distill
from tpu_engine.methods.dpo.settings import Dpo
from tpu_engine.methods.grpo.settings import Grpo, RewardSource
from tpu_engine.methods.kto.settings import Kto
from tpu_engine.methods.orpo.settings import Orpo
from tpu_engine.methods.registry import method_of
from tpu_engine.methods.reward.settings import Reward
from tpu_engine.recipe import Recipe, defaults
from tpu_engine.recipe.frozen_defaults import FROZEN_DEFAULTS, stated_settings
from tpu_engine.recipe.schema import Export, Lora, Model, Train
from tpu_engine.storage import runs, store
from tpu_engine.storage.fingerprints import MODEL_KEYS_LEFT_OUT, NOT_IN_FINGERPRINT
from tpu_engine.training.optimizer import learning_rate
from tpu_engine.training.row_order import total_steps


def chosen(size=None, hidden=4096, lora=None, **sections):
    recipe = Recipe.model_validate({"model": {"source": "m", "lora": lora}, **sections})
    choices = defaults.choose_training(recipe, method_of(recipe).learning_rate, hidden, size)
    return defaults.with_choices(recipe, choices).train


def bare_project(folder, rows):
    tiny.write_model(folder / "model")
    tiny.write_rows(folder / "rows.jsonl", tiny.chat_rows(rows))
    recipe = {"model": {"source": "./model", "lora": {}}, "data": {"train": "rows.jsonl"}}
    (folder / "bare.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "bare.yaml"


@pytest.mark.parametrize(
    ("method", "full", "with_lora"),
    [("sft", 2e-5, 2e-4), ("dpo", 1e-6, 1e-5), ("kto", 1e-6, 1e-5), ("grpo", 1e-6, 1e-5), ("reward", 1e-5, 1e-4)],
)
def test_the_rate_goes_by_the_method_and_by_lora(method, full, with_lora):
    assert chosen(method=method).learning_rate == full
    assert chosen(method=method, lora={}).learning_rate == with_lora


def test_the_rate_goes_by_the_width_the_steps_and_the_optimizer_and_a_given_one_stays():
    assert [chosen(hidden=hidden).learning_rate for hidden in (64, 1024, 8192)] == [2e-4, 8e-5, 1e-5]
    assert chosen(hidden=64, method="dpo").learning_rate == 3e-6
    assert [chosen(train={"steps": steps}).learning_rate for steps in (1, 44, 5000)] == [4e-5, 3e-5, 2e-5]
    assert chosen(train={"optimizer": "lion"}).learning_rate == 4e-6
    assert chosen(train={"learning_rate": 0}).learning_rate == 0


def test_the_warmup_wastes_no_step_unless_its_length_is_given():
    train = chosen(train={"steps": 40, "learning_rate": 1.0, "schedule": "constant"})
    assert [learning_rate(train, step, 40) for step in range(1, 7)] == pytest.approx([0.2, 0.4, 0.6, 0.8, 1, 1])
    given = chosen(train={"steps": 40, "learning_rate": 1.0, "warmup_steps": 2})
    assert [learning_rate(given, step, 40) for step in (1, 2, 3)] == [0, 0.5, 1]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(examples=st.integers(1, 10**8), in_a_row=st.integers(1, 200))
def test_any_data_gets_a_run_whose_every_step_learns(examples, in_a_row):
    size = defaults.DataSize(examples, math.ceil(examples / in_a_row))
    train = chosen(size)
    steps = total_steps(train, size.rows)
    assert steps >= 100 or train.epochs == 2
    assert train.epochs == 1 or steps - math.ceil(size.rows / train.batch_size) < 100
    assert 1 <= train.batch_size <= 128
    assert min(learning_rate(train, step, steps) for step in (1, math.ceil(steps / 2))) > 0


def test_epochs_may_be_a_fraction_and_a_whole_one_has_one_name():
    assert [total_steps(Train(batch_size=1, epochs=epochs), 30) for epochs in (0.001, 0.1, 0.55, 2)] == [1, 3, 17, 60]
    assert store.digest(stated_settings(Train(epochs=3.0))) == store.digest(stated_settings(Train(epochs=3)))


@pytest.mark.parametrize(("overrides", "steps"), [({}, 90), ({"train.batch_size": 16}, 24)])
def test_small_data_gets_enough_updates(tmp_path, overrides, steps):
    engine = Engine(bare_project(tmp_path, 200), overrides)
    assert total_steps(engine.recipe.train, engine.data.train_rows) >= steps
    assert engine.data.audit["train"]["steps_per_epoch"] == math.ceil(engine.data.train_rows / engine.recipe.train.rows)


def test_large_data_gets_full_rows(tmp_path):
    engine = Engine(bare_project(tmp_path, 3000), {"data.max_length": 128})
    assert (engine.recipe.data.packing, engine.recipe.train.epochs) == (True, 1)
    assert engine.data.audit["train"]["examples"] > 2 * engine.data.train_rows


def test_the_stored_recipe_names_the_same_run_under_other_defaults(tmp_path, monkeypatch):
    recipe = bare_project(tmp_path, 200)
    first = Engine(recipe)
    runs.describe(first.dir, first.recipe, [])
    monkeypatch.setattr(defaults, "LORA_FACTOR", 5)
    monkeypatch.setattr(defaults, "ENOUGH_STEPS", 2)
    assert Engine(recipe).dir != first.dir
    assert Engine(f"{first.dir}/recipe.yaml").dir == first.dir


@pytest.mark.full
def test_the_mesh_changes_no_choice_and_no_loss_even_with_more_devices_than_rows(tmp_path):
    recipe = bare_project(tmp_path, 12)
    alone = Engine(recipe, {"store": "alone"})
    spread = Engine(recipe, {"store": "spread", "compute.mesh": {"fsdp": 8}, "train.accumulation": 3}, devices=8)
    assert alone.recipe.train.batch_size < 8
    assert alone.dir.rpartition("/")[2] == spread.dir.rpartition("/")[2]
    for engine in (alone, spread):
        engine.run("train")
    assert spread.metrics() == pytest.approx(alone.metrics(), abs=1e-5)


def test_a_step_that_does_not_fit_is_split_into_passes(tmp_path, monkeypatch):
    model = Engine(bare_project(tmp_path, 12)).model()
    assert model.fewest_passes(64, 128, beside=0) == 1
    monkeypatch.setattr("tpu_engine.weights.sharded_model.device_memory", lambda mesh: 2**20)
    assert model.fewest_passes(64, 128, beside=0) == 64


@pytest.mark.parametrize("section", [Model, Lora, Train, Dpo, Orpo, Kto, Reward, Grpo, RewardSource, Distill, Export])
def test_every_key_of_a_name_has_a_frozen_default(section):
    """Without one, a new key would be in every name, and so rename every stored run."""
    optional = {key for key, field in section.model_fields.items() if not field.is_required()}
    left_out = {Model: MODEL_KEYS_LEFT_OUT, Train: NOT_IN_FINGERPRINT}.get(section, set())
    assert optional - left_out == FROZEN_DEFAULTS[section.__name__].keys()
