"""Runs of one model and optimizer share their training step, which each would otherwise trace and lower again.

A test that takes `monkeypatch` may change what a step computes, so its runs share steps only with each other.
"""

import inspect

import pytest

from tpu_engine.recipe.user_code import is_users
from tpu_engine.training import trainer
from tpu_engine.training.step import train_step

# These settings of `train` are an input of the compiled step, or have nothing to do with it.
OUTSIDE_THE_STEP = {"steps", "epochs", "start_from", "shuffle", "time_limit", "save_every", "keep_checkpoints"}
OUTSIDE_THE_STEP |= {"learning_rate", "schedule", "warmup_steps", "warmup_start", "log_every"}
SESSION_STEPS = {}


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    steps = {} if "monkeypatch" in inspect.signature(item.function).parameters else SESSION_STEPS

    def shared_step(model, objective):
        train = model.recipe.train
        if is_users(train.optimizer):  # Its name does not tell what its file holds.
            return train_step(model, objective)
        key = (model.setup, objective, tuple(model.trained().items()), train.model_dump_json(exclude=OUTSIDE_THE_STEP))
        if key not in steps:
            steps[key] = train_step(model, objective)
        return steps[key]

    trainer.train_step = shared_step
