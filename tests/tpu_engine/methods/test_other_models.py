"""Training and its evaluations share one copy of each of the method's other models."""

import weakref

import pytest

from tests import tiny
from tests.engine import Engine
from tpu_engine.methods.objective import objective_for
from tpu_engine.training.trainer import Trainer
from tpu_engine.weights.sharded_model import ShardedModel


@pytest.fixture
def loads(monkeypatch):
    """For each load of another model, a weak reference to one of its weights."""
    found = []

    def watched(model, converted, frozen_format, other=ShardedModel.other):
        loaded, weights = other(model, converted, frozen_format)
        found.append(weakref.ref(weights["embed.weight"]))
        return loaded, weights

    monkeypatch.setattr(ShardedModel, "other", watched)
    return found


def make_trainer(recipe):
    engine = Engine(recipe, {"evaluate.every": 2})
    return Trainer(engine.job("train"), engine.model(), objective_for(engine.recipe))


def test_a_reference_is_loaded_once_and_freed_before_training(tmp_path, loads):
    trainer = make_trainer(tiny.write_alignment(tmp_path, "dpo"))
    assert trainer.held_out and [weight() for weight in loads] == [None]


@pytest.mark.full
def test_a_reward_model_is_loaded_once_in_training_and_once_in_evaluation(tmp_path, loads):
    (judge := Engine(tiny.write_alignment(tmp_path / "judge", "reward", train={"steps": 1}))).run("train", "export")
    recipe = tiny.write_alignment(tmp_path, "grpo", grpo={"rewards": [{"model": judge.dir}], "beta": 0})
    assert make_trainer(recipe).held_out and len(loads) == 1
    (engine := Engine(recipe, {"train.steps": 1})).run("train", "export")
    loads.clear()
    assert engine.run("evaluate").keys() == {"base", "tuned"} and len(loads) == 1
