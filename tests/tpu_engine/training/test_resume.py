"""A resume deletes no good checkpoint, and finds the best step again."""

import shutil
from pathlib import Path

import pytest

from tests import tiny
from tests.engine import Engine, assert_same, tensors
from tpu_engine.errors import PodtuneError, Stopped
from tpu_engine.storage import store
from tpu_engine.training import checkpoints
from tpu_engine.training.checkpoints import UnreachableCheckpoint

ONE_STEP = {"train.time_limit": 1e-6}
BEST = {
    "train.steps": 10,
    "train.warmup_steps": 0,
    "train.keep_checkpoints": 1,
    "evaluate": {"every": 2, "keep_best": True},
}


def saved_steps(engine):
    return sorted(int(folder.rpartition("/")[2]) for folder in store.folders(f"{engine.dir}/checkpoints"))


def train_steps(recipe, settings, count):
    engine = Engine(recipe, settings | ONE_STEP)
    for _ in range(count):
        with pytest.raises(Stopped):
            engine.run("train")
    return engine


@pytest.mark.full
@pytest.mark.parametrize("error", [ValueError("UNAVAILABLE: HTTP 503"), OSError(5, "I/O error"), TimeoutError()])
def test_a_read_error_that_passes_deletes_nothing(tmp_path, monkeypatch, error):
    def fail_on_step_2(folder, like, restore=checkpoints.restore):
        if "/checkpoints/2/" in folder:
            raise error
        return restore(folder, like)

    engine = train_steps(tiny.write_project(tmp_path), {}, 2)
    with monkeypatch.context() as patch, pytest.raises(UnreachableCheckpoint):
        patch.setattr(checkpoints, "restore", fail_on_step_2)
        engine.run("train")
    assert saved_steps(engine) == [1, 2]


@pytest.mark.full
@pytest.mark.parametrize("part", ["facts/metadata", "weights/manifest.ocdbt"])
def test_a_bucket_that_refuses_for_a_while_costs_no_checkpoint(tmp_path, gcs, gcs_server, part):
    recipe = tiny.write_project(tmp_path, store=gcs)
    engine = train_steps(recipe, {}, 2)
    gcs_server.refuse = lambda url: 403 if f"checkpoints/2/{part}" in url else None
    with pytest.raises(UnreachableCheckpoint):
        engine.run("train")
    gcs_server.mend()
    assert Engine(recipe, {"train.save_every": 6}).run("train")["resumed_from"] == 2


def write_overfitting(folder):
    """The held-out answers are lower-case, so they get worse once the model has learned that answers are not."""
    recipe = tiny.write_project(folder)
    rows = [row | {"completion": row["completion"].lower()} for row in tiny.chat_rows(13, seed=1)]
    tiny.write_rows(recipe.with_name("eval.jsonl"), rows)
    return recipe


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    engine = Engine(write_overfitting(tmp_path_factory.mktemp("best")), BEST)
    best = engine.run("train")["final_step"]
    assert best <= 4
    engine.run("export")
    return best, tensors(f"{engine.dir}/model")


@pytest.mark.parametrize("has_scores", [True, False])
@pytest.mark.full
def test_the_best_step_outlives_the_metrics(tmp_path, unbroken, has_scores):
    best, weights = unbroken
    recipe = write_overfitting(tmp_path)
    stopped = train_steps(recipe, BEST, 5)
    Path(stopped.dir, "metrics.jsonl").write_text("")
    if not has_scores:  # As in a checkpoint of format 1.
        facts = f"{stopped.dir}/checkpoints/5/facts/metadata"
        store.write_json(facts, store.read_json(facts) | {"evaluations": None})
    engine = Engine(recipe, BEST)
    assert engine.run("train")["final_step"] == best
    engine.run("export")
    assert_same(tensors(f"{engine.dir}/model"), weights)


@pytest.mark.full
def test_a_damaged_best_checkpoint_is_made_again(tmp_path, unbroken, capsys):
    best, weights = unbroken
    engine = Engine(write_overfitting(tmp_path), BEST)
    engine.run("train")
    shutil.rmtree(f"{engine.dir}/checkpoints/{best}/weights/d")
    assert engine.run("train")["final_step"] == best
    assert "is trained again" in capsys.readouterr().out
    engine.run("export")
    assert_same(tensors(f"{engine.dir}/model"), weights)


def test_the_only_checkpoint_is_not_deleted_unasked(tmp_path):
    engine = train_steps(tiny.write_project(tmp_path), {}, 1)
    Path(engine.dir, "checkpoints/1/facts/metadata").write_text("")
    with pytest.raises(PodtuneError, match="No older one is left"):
        engine.run("train")
    assert saved_steps(engine) == [1]
