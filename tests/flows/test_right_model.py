"""No run is promoted, published or ranked first by a comparison that was not made, or was not fair."""

from pathlib import Path

import pytest
import yaml

from flows.finetune import finetune
from flows.stages import export_flow, publish_flow, train_flow
from flows.sweep import sweep
from tasks.release import catalogue
from tasks.release.pruning import prune
from tests import tiny
from tpu_engine.errors import BadInput, Rejected
from tpu_engine.storage import champions, exports

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("quick_flows")]
TRAIN = {"learning_rate": 0.01, "batch_size": 4, "steps": 2}
PUBLISH = {"repo": "me/bot"}
UNCHECKED = {"gate": {"base": {}, "champion": {}}}
RATE = "train.learning_rate"


def test_a_harmed_model_is_published_only_on_request(tmp_path, hub):
    recipe = str(tiny.write_project(tmp_path, train=TRAIN | {"learning_rate": 5}, publish=PUBLISH))
    train_flow(recipe)
    export_flow(recipe)
    with pytest.raises(Rejected, match="worse than the base"):
        publish_flow(recipe)
    with pytest.raises(Rejected, match="worse than the base"):
        finetune(recipe, {"data.eval": []})
    assert not hub.repos and not champions.champion_of(f"{tmp_path}/store/runs/tiny")
    assert finetune(recipe, UNCHECKED)["publish"]["commit"] == hub.repos["me/bot"]["commits"][0]


def test_an_unchanged_model_does_not_pass_the_default_gate(tmp_path):
    recipe = str(tiny.write_project(tmp_path, train=TRAIN | {"learning_rate": 0, "steps": 1}, gate={}))
    with pytest.raises(Rejected, match="did not change") as rejection:
        finetune(recipe)
    assert rejection.value.result["gain"] == 0


def test_what_nothing_would_check_is_not_trained_for_the_hub(tmp_path):
    recipe = str(tiny.write_alignment(tmp_path, "grpo", train=TRAIN, publish=PUBLISH, data={"eval": []}))
    with pytest.raises(BadInput, match="publish: without held-out rows"):
        finetune(recipe)
    assert not list(tmp_path.glob("store/runs/*/*/checkpoints"))


def test_the_champion_is_compared_only_as_it_is_prompted_and_with_its_own_next_export(tmp_path):
    template = "{{ mood }}" + tiny.TEMPLATE
    data = {"chat_template": template, "chat_options": {"mood": "calm"}}
    recipe = str(tiny.write_project(tmp_path, train=TRAIN, gate={}, data=data))
    first = finetune(recipe)
    for changes, cause in [
        ({"data.chat_template": "Hello. " + template}, "data.chat_template"),
        ({"data.chat_options.mood": "wild"}, "data.chat_options"),
        ({"data.chat": False, "data.chat_options": {}}, "data.chat and"),
    ]:
        with pytest.raises(BadInput, match=f"gate.champion: .*{cause}"):
            finetune(recipe, changes)
    with pytest.raises(BadInput, match=r"gate\.champion: "):
        sweep(recipe, vary={"data.chat_options.mood": ["calm", "wild"]})
    assert len(list(tmp_path.glob("store/runs/*/*/checkpoints"))) == 1

    # Other text that gives the same tokens is no obstacle.
    again = finetune(recipe, {"data.chat_template": "{# edited #}" + template})
    assert again["run_dir"] == first["run_dir"]
    assert again["eval"]["champion"]["loss"] == pytest.approx(first["eval"]["tuned"]["loss"], abs=1e-6)


def test_a_sweeps_winner_is_what_its_name_means_and_what_prune_keeps(tmp_path, monkeypatch):
    values = yaml.safe_load(tiny.write_project(tmp_path, train=TRAIN).read_text())
    monkeypatch.chdir(tmp_path)
    result = sweep(values, None, {RATE: [0.01, 5]})
    winner, loser = (catalogue.StoredRun(run["run_dir"]) for run in result["runs"])
    assert result["best"]["overrides"] == {RATE: 0.01}
    assert [run.result()["status"] for run in (winner, loser)] == ["completed", "outranked"]
    assert ">outranked<" in Path(loser.directory, "report.html").read_text()
    assert exports.model_of(winner.home) == result["model_dir"]
    assert prune(f"{tmp_path}/store", None, 1, False, print) == [loser.directory]


@pytest.mark.parametrize(
    ("method", "vary", "by", "cause"),
    [
        ("sft", {"seed": [0, 1]}, None, "other rows"),
        ("dpo", {"dpo.beta": [0.1, 1]}, "margin", "dpo.beta changes what that measures"),
    ],
)
def test_a_sweep_that_could_not_be_ranked_trains_nothing(tmp_path, method, vary, by, cause):
    recipe = str(tiny.write_alignment(tmp_path, method, train=TRAIN, data={"eval": None, "holdout": {"share": 0.3}}))
    with pytest.raises(BadInput, match=cause):
        sweep(recipe, None, vary, by)
    assert not (tmp_path / "store/runs").exists()
