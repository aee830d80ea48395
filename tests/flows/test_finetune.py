import json
import os
import shutil
from pathlib import Path

import httpx
import pytest
import yaml

from tests import tiny
from tests.command import killed_when, podtune
from tests.engine import Engine, assert_same, tensors
from tests.inprocess import podtune_here
from tpu_engine.storage import runs

pytestmark = pytest.mark.usefixtures("prefect_server")


def test_one_command_trains_and_publishes_and_does_nothing_twice(tmp_path, hub, prefect_server):
    name = "<b>bot $(y) `z`"
    sections = {"model": {"lora": {"rank": 4}}, "evaluate": {"prompts": ["1 red"], "max_new_tokens": 4}}
    recipe = tiny.write_project(tmp_path, name=name, publish={"repo": "me/bot"}, **sections)
    for shadow in ("tasks", "flows", "tpu_engine"):
        (tmp_path / f"{shadow}.py").write_text("raise SystemExit('shadowed')")
    hub.create("me/bot", True, {"model.safetensors.index.json": b"stale", "notes.txt": b"mine"})
    hub.failing_commits = 1

    result = podtune("run", recipe, cwd=tmp_path)
    folder, stderr = Path(result["run_dir"]), result.pop("stderr")
    assert result["stages"] == dict.fromkeys(["convert", "prepare", "train", "evaluate", "export", "publish"], "ran")
    assert result == json.loads((folder / "result.json").read_text())
    assert result["eval"]["tuned"]["loss"] < result["eval"]["base"]["loss"]
    assert [json.loads(line)["step"] for line in stderr.splitlines() if line.startswith("{")] == [1, 2, 3, 4, 5, 6]
    artifacts = httpx.post(f"{prefect_server.api_url}/artifacts/filter", json={}).json()
    keys = {"converted-model", "data-audit", "training", "evaluation", "export", "published-model"}
    assert keys <= {artifact["key"] for artifact in artifacts}
    assert [artifact for artifact in artifacts if artifact["type"] and not artifact["description"]] == []
    assert f"The run's folder is {folder}" in stderr
    assert any(artifact["type"] == "progress" and artifact["data"] == 100 for artifact in artifacts)

    repo = hub.repos["me/bot"]
    for published, local in (
        ("model.safetensors", "model/model.safetensors"),
        ["adapter/adapter_model.safetensors"] * 2,
    ):
        assert repo["files"][published] == (folder / local).read_bytes()
    assert "notes.txt" in repo["files"] and "model.safetensors.index.json" not in repo["files"]
    card = repo["files"]["README.md"].decode()
    assert (
        f"{result['eval']['tuned']['loss']:.4g}" in card and "podtune" in yaml.safe_load(card.split("---")[1])["tags"]
    )
    assert not any(text in card for text in ("<b>", "`z`", str(tmp_path), hub.token))

    again = podtune_here("run", folder / "recipe.yaml", settings={"train.accumulation": 2})
    assert set(again["stages"].values()) == {"cached"} and again["run_dir"] == str(folder)
    assert len(repo["commits"]) == 1

    podtune_here("publish", recipe, settings={"publish.repo": "other"})
    assert hub.repos["me/other"]["private"] and "config.json" in hub.repos["me/other"]["files"]


@pytest.mark.full
def test_conversion_is_cached_by_content(tmp_path):
    recipe = tiny.write_project(tmp_path)
    first = Engine(recipe).converted
    os.utime(tmp_path / "model/model.safetensors")
    assert podtune_here("convert", recipe)["stages"] == {"convert": "cached"}
    shutil.rmtree(f"{first}/weights/norm.weight")
    assert podtune_here("convert", recipe)["stages"] == {"convert": "ran"}
    tiny.write_model(tmp_path / "model", seed=1)
    assert Engine(recipe).converted != first


@pytest.mark.full
def test_the_stages_run_one_by_one_and_change_hosts_between(tmp_path):
    recipe = tiny.write_project(tmp_path, shows_answers=True, data={"packing": False})
    two = {"compute.processes": 2}
    assert podtune_here("data", recipe)["data"]["eval"]["rows_used"] == 13
    assert not (tmp_path / "store/converted").exists()
    assert "podtune train" in podtune_here("export", recipe, code=2)["error"]
    base = podtune_here("eval", recipe, settings=two)["eval"]  # 13 rows on 2 processes.
    stopped = podtune_here("train", recipe, settings=two | {"train.time_limit": "0.001s"}, code=75)
    assert stopped["status"] == json.loads(Path(stopped["run_dir"], "result.json").read_text())["status"] == "stopped"
    assert podtune_here("train", recipe)["train"]["resumed_from"] == 1
    exported = podtune_here("export", recipe, settings=two)["model_dir"]

    alone = Engine(recipe, {"name": "alone"})
    assert list(base) == ["base"]
    assert base["base"]["loss"] == pytest.approx(alone.run("train", "export", "evaluate")["base"]["loss"], abs=1e-6)
    assert len(base["base"]["shown_answers"]) == 3
    assert_same(tensors(exported), tensors(f"{alone.dir}/model"), atol=1e-3)


@pytest.mark.full
@pytest.mark.extra
def test_kill_9_in_a_step_and_in_a_save_changes_nothing(tmp_path):
    train = {"steps": 400, "save_every": 40, "learning_rate": 1e-3}
    recipe = tiny.write_project(tmp_path, model={"lora": {"rank": 4, "dropout": 0.1}}, train=train)
    folder = Engine(recipe).dir

    def saving():
        return any(Path(folder, "checkpoints").glob("*tmp*")) and len(runs.read_metrics(folder)) > 100

    for moment in (lambda: len(runs.read_metrics(folder)) > 60, saving):
        killed_when(moment, "run", recipe)
    result = podtune_here("run", recipe)
    (unbroken := Engine(recipe, {"name": "unbroken"})).run("train", "export")
    assert result["train"]["resumed_from"] >= 80
    assert_same(tensors(result["model_dir"]), tensors(f"{unbroken.dir}/model"))
    assert [row["loss"] for row in runs.read_metrics(folder)] == unbroken.metrics()
