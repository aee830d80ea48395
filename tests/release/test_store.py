"""A store that a release wrote is still good: nothing in it is paid for twice."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from flows.finetune import finetune
from flows.retrain import retrain
from tests.engine import Engine
from tests.inprocess import podtune_here
from tests.release import archive
from tests.release.conftest import Project
from tests.release.surface import json_keys
from tpu_engine.data import preparation
from tpu_engine.data.encoding.text import TextEncoder
from tpu_engine.inference import load

FINISHED = ["sft", "dpo", "grpo", "lora"]
COSTLY_STAGES = ["convert", "train", "export", "evaluate"]  # Data is prepared again if its key has changed.


def test_the_engine_finds_finished_runs_done_and_resumes_the_stopped_one(project):
    before = project.costly_files()
    for name in FINISHED:
        engine = Engine(project.recipe(name))
        assert engine.dir == str(project.run_dir(name))
        engine.run("train", "evaluate", "export")
    assert project.costly_files() == before

    stopped = Engine(project.recipe("stopped"))
    trained = stopped.run("train")
    assert trained["resumed_from"] == project.expected["stopped_after"]
    assert trained["final_step"] == project.expected["best_step"]
    stopped.run("export")
    project.assert_ends_as_the_unbroken_run()


def test_a_changed_default_gives_a_new_run_and_the_stored_recipe_resumes_the_old_one(tmp_path):
    archive.unpack(Path(__file__).with_name("a39eafb"), tmp_path)
    project = Project(tmp_path, json.loads((tmp_path / "expected.json").read_text()))
    assert Engine(project.recipe("bare")).dir != str(project.run_dir("bare"))

    old = Engine(project.stored_recipe("bare"), {"train.time_limit": None})
    assert old.dir == str(project.run_dir("bare"))
    assert old.run("train")["resumed_from"] == 1
    resumed = list(zip(old.metrics("learning_rate"), old.metrics("loss"), strict=True))
    np.testing.assert_allclose(resumed, project.expected["bare_metrics"], rtol=1e-5)


def test_corrected_labels_are_not_hidden_by_a_released_run(project, monkeypatch):
    before = project.costly_files()
    released_tokens = TextEncoder.tokens

    def corrected(*arguments):
        tokens = released_tokens(*arguments)
        tokens["supervised"][-1] ^= True
        return tokens

    monkeypatch.setattr(TextEncoder, "tokens", corrected)
    monkeypatch.setattr(preparation, "REVISION", preparation.REVISION + 1)
    assert Engine(project.recipe("sft")).dir != str(project.run_dir("sft"))
    assert project.costly_files() == before


@pytest.mark.full
@pytest.mark.usefixtures("prefect_server")
def test_the_flows_find_every_stage_cached(project):
    before = project.costly_files()
    tick = retrain(project.recipe("sft"))
    assert {tick.get("stages", {}).get(stage, "cached") for stage in COSTLY_STAGES} == {"cached"}
    assert retrain(project.recipe("sft"))["status"] == "skipped"
    for name, recipe in itertools.product(FINISHED, (project.recipe, project.stored_recipe)):
        result = finetune(recipe(name))
        assert result["status"] == "completed"
        assert result["run_dir"] == str(project.run_dir(name))
        assert {result["stages"][stage] for stage in COSTLY_STAGES} == {"cached"}
    assert project.costly_files() == before


@pytest.mark.full
@pytest.mark.usefixtures("quick_flows")
def test_the_flow_resumes_the_stopped_run(project):
    result = finetune(project.recipe("stopped"))
    assert result["train"]["resumed_from"] == project.expected["stopped_after"]
    assert result["train"]["final_step"] == project.expected["best_step"]
    assert set(project.expected["result_keys"]["stopped"]) <= json_keys(result)
    project.assert_ends_as_the_unbroken_run()


@pytest.mark.full
def test_the_runs_are_listed_and_the_champion_answers(project):
    store = project.folder / "store"
    listed = podtune_here("runs", "list", "--store", store)["runs"]
    for today, released in zip(listed, project.expected["listed"], strict=True):
        assert {key: today[key] for key in released} == released
    shown = podtune_here("runs", "show", "sft", "--store", store)
    assert shown["champion"] and shown["run_dir"] == str(project.run_dir("sft"))
    assert set(project.expected["result_keys"]["sft"]) <= json_keys(shown)
    champion = load(store / "runs/sft")
    for prompt, answer in project.expected["champion_answers"].items():
        assert champion.generate(prompt, max_new_tokens=4) == answer


@pytest.mark.full
@pytest.mark.usefixtures("quick_flows")
@pytest.mark.parametrize("name", FINISHED)
def test_a_new_run_has_the_released_name_and_every_released_key(project, name):
    shutil.rmtree(project.folder / "store")
    result = finetune(project.recipe(name))
    assert result["run_dir"] == str(project.run_dir(name))
    assert not set(project.expected["result_keys"][name]) - json_keys(result)
