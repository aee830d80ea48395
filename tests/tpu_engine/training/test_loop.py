import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import tiny
from tests.engine import Engine, assert_same, tensors
from tpu_engine.errors import BadInput, PodtuneError, Stopped
from tpu_engine.hardware.specs import CHIPS, Chip
from tpu_engine.methods.sft.objective import SftObjective
from tpu_engine.storage import runs
from tpu_engine.training import trainer
from tpu_engine.training.row_order import step_rows
from tpu_engine.training.step import abstract_state, first_state


@pytest.fixture
def recipe(tmp_path):
    return tiny.write_project(tmp_path)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    engine = Engine(tiny.write_project(tmp_path_factory.mktemp("unbroken")))
    engine.run("train", "export")
    return engine


def saved_steps(engine):
    return sorted(int(path.name) for path in Path(engine.dir, "checkpoints").iterdir())


def assert_ends_as(engine, unbroken, atol=0.0):
    engine.run("export")
    assert_same(tensors(f"{engine.dir}/model"), tensors(f"{unbroken.dir}/model"), atol)
    assert engine.metrics("step") == [1, 2, 3, 4, 5, 6]
    assert engine.metrics() == pytest.approx(unbroken.metrics(), rel=0, abs=atol)


def test_two_epochs_train_each_example_twice_and_keep_two_checkpoints(unbroken):
    examples, tokens = unbroken.metrics("examples"), unbroken.metrics("tokens")
    assert sum(examples[:3]) == sum(examples[3:]) == 26
    assert sum(tokens) == 2 * unbroken.data.audit["train"]["tokens"]
    assert unbroken.metrics()[-1] < 0.7 * unbroken.metrics()[0]
    assert min(unbroken.metrics("tokens_per_second") + unbroken.metrics("peak_memory_gib")) > 0
    assert saved_steps(unbroken) == [4, 6]


@settings(derandomize=True)
@given(st.integers(1, 60), st.integers(1, 20), st.integers(0, 2**31 - 1), st.integers(0, 3))
def test_an_epoch_holds_each_row_once(rows, batch_size, seed, epoch):
    steps = -(-rows // batch_size)
    found = [step_rows(epoch * steps + step, rows, batch_size, seed) for step in range(1, steps + 1)]
    assert sorted(np.concatenate(found)) == list(range(rows))


def test_the_order_depends_on_the_seed_and_the_epoch():
    assert len({tuple(step_rows(step, 50, 50, seed)) for step in (1, 2) for seed in (0, 1)}) == 4


@pytest.mark.full
def test_stopping_after_every_step_changes_nothing(recipe, unbroken):
    engine = Engine(recipe, {"train.time_limit": 1e-6})
    for step in range(1, 6):
        with pytest.raises(Stopped, match=f"time limit after step {step} "):
            engine.run("train")
        with open(f"{engine.dir}/metrics.jsonl", "a") as file:  # As a kill in the next steps would leave it.
            file.write(json.dumps({"step": step + 1, "loss": 0}) + '\n{"step": ')
    assert engine.run("train")["resumed_from"] == 5
    assert_ends_as(engine, unbroken)


@pytest.mark.full
def test_a_run_resumes_on_another_mesh_and_accumulation(recipe, unbroken):
    with pytest.raises(Stopped):
        Engine(recipe, {"train.time_limit": 1e-6, "train.accumulation": 2, "compute.mesh": {"tp": 2}}, 4).run("train")
    engine = Engine(recipe)
    assert engine.run("train")["resumed_from"] == 1
    assert_ends_as(engine, unbroken, atol=1e-3)


@pytest.mark.full
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[::-1])])
def test_a_corrupt_newest_checkpoint_falls_back_loudly(recipe, unbroken, capsys, damage):
    (engine := Engine(recipe)).run("train")
    damage(max(Path(engine.dir, "checkpoints/6/weights").rglob("d/*"), key=lambda path: path.stat().st_size))
    with pytest.raises(PodtuneError, match=r"Running (it|the recipe) again"):
        engine.run("export")
    assert engine.run("train")["resumed_from"] == 4
    assert "Falling back" in capsys.readouterr().out
    assert_ends_as(engine, unbroken)


def test_a_checkpoint_from_a_later_release_is_refused_and_kept(recipe):
    engine = Engine(recipe, {"train.time_limit": 1e-6})
    with pytest.raises(Stopped):
        engine.run("train")
    Path(engine.dir, "checkpoints/1/facts/metadata").write_text('{"format": 99}')
    with pytest.raises(BadInput, match="upgrade podtune"):
        engine.run("train")
    assert saved_steps(engine) == [1]


@pytest.mark.parametrize(("rate", "save_every"), [(np.inf, 1), (np.inf, 2), (np.nan, 2)])
def test_a_non_finite_run_stops_and_keeps_the_last_good_checkpoint(recipe, monkeypatch, rate, save_every):
    monkeypatch.setattr(trainer, "learning_rate", lambda train, step, steps: rate if step == 3 else 0.01)
    engine = Engine(recipe, {"train.save_every": save_every, "train.keep_checkpoints": 1})
    with pytest.raises(PodtuneError, match="not finite"):
        engine.run("train")
    assert saved_steps(engine) == [2]


def test_a_finished_run_needs_no_checkpoints(recipe):
    (engine := Engine(recipe)).run("train", "export", "evaluate")
    shutil.rmtree(f"{engine.dir}/checkpoints")
    assert engine.job("train").finished()["steps"] == 6
    Path(engine.dir, "model/model.safetensors").unlink()
    assert engine.job("train").finished() is engine.job("export").finished() is None


def test_small_updates_reach_the_norms_of_a_bfloat16_model(recipe):
    tiny.write_model(recipe.with_name("model"), dtype=ml_dtypes.bfloat16)
    overrides = {"model.dtype": "bfloat16", "train.learning_rate": 1e-6, "train.steps": 2, "export.dtype": "float32"}
    (engine := Engine(recipe, overrides)).run("train", "export")
    before, after = (
        tensors(folder)["model.norm.weight"] for folder in (recipe.with_name("model"), f"{engine.dir}/model")
    )
    assert (after != before.astype(np.float32)).mean() > 0.9


def test_optimizer_state_is_sharded_from_the_start(recipe):
    engine = Engine(recipe, {"train.batch_size": 8}, devices=8)
    model = engine.model()
    state = first_state(model, SftObjective(), model.load_start(engine.converted))
    for tree in (
        state.weights,
        state.optimizer.mu,
        state.optimizer.nu,
        abstract_state(model, SftObjective()).optimizer.nu,
    ):
        x = tree["layers.up.weight"]
        assert x.sharding.shard_shape(x.shape) == (2, 64, 4)


@pytest.mark.full
def test_wandb_gets_one_run_with_every_logged_step(recipe):
    from wandb.proto.wandb_internal_pb2 import Record

    overrides = {"wandb": {"project": "tests"}, "train.log_every": 2}
    with pytest.raises(Stopped):
        Engine(recipe, overrides | {"train.time_limit": 1e-6}).run("train")
    (engine := Engine(recipe, overrides)).run("train")
    files, logged = list(Path(engine.dir).glob("wandb/offline-run-*/*.wandb")), {}
    for content in (file.read_bytes() for file in files):
        assert len(content) < 2**15  # One block of W&B's log format, so no record is split.
        at = 7
        while at < len(content):
            size = int.from_bytes(content[at + 4 : at + 6], "little")
            items = Record.FromString(content[at + 7 : at + 7 + size]).history.item
            row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
            logged |= {row["train/step"]: row["train/loss"]} if row else {}
            at += 7 + size
    assert len({file.name for file in files}) == 1
    assert logged == dict(zip([2, 4, 6], engine.metrics(), strict=True))


@pytest.mark.full
def test_the_best_step_is_kept_and_patience_ends_the_run(recipe):
    """The held-out answers are lower-case, so they get worse once the model has learned that answers are not."""
    rows = [row | {"completion": row["completion"].lower()} for row in tiny.chat_rows(13, seed=1)]
    tiny.write_rows(recipe.with_name("eval.jsonl"), rows)
    settings = {
        "train.steps": 60,
        "train.keep_checkpoints": 1,
        "evaluate": {"every": 2, "keep_best": True, "patience": 2},
    }
    engine = Engine(recipe, settings)
    for _ in range(3):
        with pytest.raises(Stopped):
            Engine(recipe, settings | {"train.time_limit": 1e-6}).run("train")
    result = engine.run("train")
    losses = {row["step"]: row["eval"]["loss"] for row in runs.read_metrics(engine.dir) if "eval" in row}
    best = min(losses, key=losses.get)
    assert saved_steps(engine) == [result["final_step"], result["steps"]] == [best, best + 4]
    assert engine.run("export")["reloaded_loss"] == engine.run("evaluate")["tuned"]["loss"] == losses[best]


def test_a_profile_is_written_on_request_and_changes_nothing(recipe, unbroken):
    engine = Engine(recipe, {"train.profile": True})
    engine.run("train")
    assert len(list(Path(engine.dir, "profile").rglob("*.xplane.pb"))) == 1
    assert not Path(unbroken.dir, "profile").exists() and Path(engine.dir).name == Path(unbroken.dir).name
    assert_ends_as(engine, unbroken)


def test_steps_that_are_queued_give_the_same_run(recipe, unbroken, monkeypatch):
    monkeypatch.setitem(CHIPS, "cpu", Chip(tflops=1))  # As on an accelerator.
    engine = Engine(recipe, {"train.save_every": 4})
    engine.run("train")
    seconds = engine.metrics("seconds")
    assert seconds[0] != seconds[1] == seconds[2] == seconds[3] != seconds[4] == seconds[5]
    assert saved_steps(engine) == [4, 6] and min(engine.metrics("mfu")) > 0
    assert_ends_as(engine, unbroken)
