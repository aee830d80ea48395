import pytest

from tests import tiny
from tpu_engine.recipe import load_recipe
from tpu_engine.storage.fingerprints import fingerprint

SAME = {
    "compute.mesh": {"tp": 2},
    "compute.processes": 2,
    "model.attention": "splash",
    "train.accumulation": 2,
    "train.remat": "full",
    "train.log_every": 5,
    "train.save_every": 7,
    "train.time_limit": "7h",
    "train.epochs": 3,  # Steps win.
    "train.weight_decay": 0,
    "export.dtype": "float16",
    "publish.repo": "me/model",
    "wandb.project": "p",
}
NEW = {
    "seed": 1,
    "model.dtype": "bfloat16",
    "model.lora": {},
    "train.batch_size": 8,
    "train.steps": 7,
    "train.optimizer": "lion",
    "train.learning_rate": "2e-4",
    "train.max_grad_norm": None,
}


@pytest.mark.parametrize(("key", "value"), (SAME | NEW).items())
def test_the_fingerprint_covers_what_decides_the_weights(tmp_path, key, value):
    path = tiny.write_project(tmp_path)
    before, after = (
        fingerprint(load_recipe(path, overrides), "m", "d", {}, {}, None) for overrides in ({}, {key: value})
    )
    assert (before == after) == (key in SAME)


def test_a_release_does_not_rename_runs(tmp_path):
    assert fingerprint(load_recipe(tiny.write_project(tmp_path)), "m", "d", {}, {}, None) == "a378e5e303d97b64"
