"""What is published is what was trained and scored, and no good model is lost on the way."""

import itertools
import shutil
from pathlib import Path

import ml_dtypes
import pytest

from flows.finetune import finetune
from flows.stages import export_flow
from tasks.dispatch.leases import locks
from tasks.release import catalogue
from tasks.release.promotion import promote_by_hand
from tests import tiny
from tests.engine import Engine, assert_same, tensors
from tests.inprocess import killed_after
from tpu_engine.errors import BadInput, Rejected, Stopped
from tpu_engine.storage import champions, exports, store

pytestmark = pytest.mark.full


@pytest.fixture
def recipe(tmp_path, quick_flows):
    return str(tiny.write_project(tmp_path, publish={"repo": "me/bot"}, gate={}))


def ran(result):
    return {stage for stage, state in result["stages"].items() if state == "ran"}


def assert_published(hub, result):
    files = {name: content for name, content in hub.repos["me/bot"]["files"].items() if name != "README.md"}
    assert files == {path.name: path.read_bytes() for path in Path(result["model_dir"]).iterdir()}
    assert hub.repos["me/bot"]["tags"][result["publish"]["tag"]] == hub.repos["me/bot"]["commits"][-1]


def test_each_change_redoes_and_publishes_what_it_touches(recipe, hub):
    first = finetune(recipe)
    shutil.rmtree(f"{first['run_dir']}/checkpoints")
    settings = {"evaluate": {"prompts": ["1 red"], "max_new_tokens": 2}}
    assert ran(finetune(recipe, settings)) == {"evaluate", "gate", "publish"}

    settings["export.shard_gb"] = 4e-5
    sharded = finetune(recipe, settings)
    assert ran(sharded) == {"train", "export", "evaluate", "gate", "publish"}
    assert "model.safetensors" not in store.files(sharded["model_dir"])
    assert_published(hub, sharded)

    settings["data.chat_template"] = "{# The same tokens. #}" + tiny.TEMPLATE
    edited = finetune(recipe, settings)
    assert edited["run_dir"] == first["run_dir"] and edited["model_dir"] == first["model_dir"]
    assert b"The same tokens" in hub.repos["me/bot"]["files"]["chat_template.jinja"]
    assert_published(hub, edited)
    assert not ran(finetune(recipe, settings))


def test_weights_that_come_out_differently_are_exported_and_published(recipe, hub):
    first = finetune(recipe)
    before = hub.repos["me/bot"]["files"]["model.safetensors"]
    shutil.rmtree(f"{first['run_dir']}/checkpoints")
    Path(first["run_dir"], "stages/train.json").unlink()
    again = finetune(recipe, {"train.accumulation": 2})  # Sums are taken in another order.
    assert again["run_dir"] == first["run_dir"] and hub.repos["me/bot"]["files"]["model.safetensors"] != before
    assert_published(hub, again)


def test_an_edited_harness_task_is_scored_again(tmp_path):
    (tmp_path / "tasks").mkdir()
    recipe = tiny.write_project(tmp_path, evaluate={"tasks": ["own"], "task_folder": "tasks"})
    keys = []
    for text in ("task: own", "task: own\nnum_fewshot: 1"):
        (tmp_path / "tasks/own.yaml").write_text(text)
        keys.append(Engine(recipe).job("evaluate").key())
    assert keys[0] != keys[1]


def test_the_gate_judges_the_files_and_a_rejected_export_replaces_no_champions(tmp_path, quick_flows):
    sections = {"train": {"learning_rate": 1e-6, "steps": 2}, "gate": {"min": {"accuracy": 0.9}}}
    recipe = str(tiny.write_alignment(tmp_path, "dpo", publish={"repo": "me/bot"}, **sections))
    tiny.write_model(tmp_path / "model", dtype=ml_dtypes.bfloat16)
    first = finetune(recipe)
    assert first["export"]["dtype"] == "float32" and "keeps only" in first["warnings"][0]
    weights = tensors(first["model_dir"])

    with pytest.raises(Rejected, match="accuracy") as rejection:
        finetune(recipe, {"export.dtype": "bfloat16"})
    assert rejection.value.result["model_dir"] == f"{first['run_dir']}/staged/model"
    with pytest.raises(Rejected, match="the champion's is"):
        finetune(recipe, {"export.dtype": "bfloat16", "gate": {"base": {}}})
    assert export_flow(recipe, {"export.dtype": "float16"})["status"] == "ungated"
    assert_same(tensors(first["model_dir"]), weights)

    promoted = promote_by_hand(catalogue.StoredRun(first["run_dir"]), "promote by hand", print)
    assert promoted["eval"] == first["eval"] and promoted["export"] == first["export"]
    assert_published(quick_flows, promoted)


@pytest.mark.parametrize("where", ["tmp_path", "gcs"])
def test_a_kill_anywhere_in_a_second_export_leaves_a_whole_model(request, tmp_path, where):
    root = f"{request.getfixturevalue(where)}/store"
    recipe = tiny.write_project(tmp_path, store=root, train={"steps": 1})
    first = Engine(recipe)
    first.run("train", "export")
    weights = tensors(f"{first.dir}/model")
    for changes in itertools.count(0, 3):
        engine = Engine(recipe, {"export.shard_gb": 6e-5 + changes * 1e-9 if changes % 2 else 4 + changes})
        with killed_after(changes, first.dir) as died_at:
            engine.run("export")
            exports.install(engine.dir)
        assert_same(tensors(exports.model_of(engine.dir)), weights)
        if not died_at:
            break
    assert changes > 15 and engine.job("export").current_export().folder == engine.dir
    assert not store.files(f"{engine.dir}/staged")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (Path.unlink, "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4]), "was written with"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4] + b"\1\2\3\4"), "has changed"),
    ],
)
def test_a_run_with_damaged_weights_is_not_promoted_until_it_is_mended(recipe, hub, damage, cause):
    first = finetune(recipe)
    second = finetune(recipe, {"train.learning_rate": 0.011})
    earlier = catalogue.StoredRun(first["run_dir"])
    damage(Path(first["model_dir"], "model.safetensors"))
    for action in ("rollback", "promote by hand"):
        with pytest.raises(BadInput, match=f"model.safetensors.* {cause}"):
            promote_by_hand(earlier, action, print)
    assert champions.champion_of(earlier.home) == second["run_dir"]
    assert_published(hub, second)
    assert ran(finetune(recipe)) == {"export"}
    assert_published(hub, promote_by_hand(earlier, "rollback", print))


def test_a_promotion_that_dies_after_its_commit_is_undone_by_the_champions_recipe(recipe, hub):
    finetune(recipe)
    with killed_after(0, "champion.json") as died_at:
        finetune(recipe, {"train.learning_rate": 0.011})
    assert died_at and len(hub.repos["me/bot"]["commits"]) == 2
    assert_published(hub, finetune(recipe))


def test_damaged_records_are_written_again_or_named(recipe):
    first = finetune(recipe)
    folder = Path(first["run_dir"])
    records = [folder / name for name in ("result.json", "lineage.json", "scores.json", "recipe.yaml", "metrics.jsonl")]
    for path in [*records, *folder.parents[2].glob("scores/*")]:
        path.write_bytes(path.read_bytes()[:-20])
    run = catalogue.StoredRun(first["run_dir"])
    for read in (run.result, run.recipe, lambda: catalogue.compare(run, run)):
        with pytest.raises(BadInput, match=r"damaged\. Run its recipe again"):
            read()
    assert finetune(recipe)["eval"] == first["eval"] == run.result()["eval"] and run.lineage().uses

    folder.with_name("champion.json").write_text('{"format": 1, "champ')
    with pytest.raises(BadInput, match=r"champion\.json is damaged\. `podtune runs promote"):
        finetune(recipe, {"train.steps": 7})
    assert len(catalogue.all_runs(str(folder.parents[2]))) == 1
    promote_by_hand(run, "promote by hand", print)
    assert run.is_champion


def test_warnings_reach_the_result_and_the_report(tmp_path, quick_flows):
    recipe = str(tiny.write_alignment(tmp_path, "sft"))
    with pytest.raises(Stopped):
        finetune(recipe, {"train.time_limit": 1e-6})
    result = finetune(recipe, {"train": {"steps": 2, "learning_rate": 5}})
    causes = [
        "train.batch_size, train.save_every no longer",
        "preference pairs",
        "does not resume",
        "worse than the base",
    ]
    assert [cause in sentence for cause, sentence in zip(causes, result["warnings"], strict=True)] == [True] * 4
    assert "train.learning_rate" in result["warnings"][2]
    assert all(cause in Path(result["report"]).read_text() for cause in causes)
    assert store.read_json(f"{result['run_dir']}/result.json") == result


@pytest.mark.parametrize("where", ["tmp_path", "gcs"])
def test_a_kept_step_is_exported_while_its_run_is_held(quick_flows, tmp_path, request, where):
    root = f"{request.getfixturevalue(where)}/store"
    recipe = str(tiny.write_project(tmp_path, store=root, train={"schedule": "constant"}))
    engine, shorter = Engine(recipe), Engine(recipe, {"train.steps": 4})
    engine.run("train")
    shorter.run("train", "export")
    store.remove(f"{engine.dir}/stages")  # As if it were still training.
    with locks.exclusive(engine.dir, None):
        result = export_flow(recipe, step=4)
    assert result["model_dir"] == f"{engine.dir}/steps/4/model"
    assert_same(tensors(result["model_dir"]), tensors(f"{shorter.dir}/model"))
    assert not store.files(f"{engine.dir}/steps/4/checkpoints") and not store.exists(f"{engine.dir}/model")
    store.remove(f"{engine.dir}/checkpoints/4")
    assert not ran(export_flow(recipe, step=4))
    with pytest.raises(BadInput, match="no checkpoint of step 2; it keeps 6"):
        export_flow(recipe, step=2)
