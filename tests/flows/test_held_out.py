"""Scores are called held out only where they are, wherever a user reads them."""

import re
import shutil
from pathlib import Path

import pytest

from flows.finetune import finetune
from tests import tiny
from tpu_engine.errors import BadInput
from tpu_engine.storage import runs

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("quick_flows")]
SLICE = {"data.eval": None, "data.holdout.share": 0.4}


def test_scores_of_training_data_are_called_that(tmp_path, hub):
    recipe = tiny.write_project(tmp_path, data={"eval": "train.jsonl"}, publish={"repo": "me/bot"})
    result = finetune(str(recipe), {"evaluate.every": 6})
    card = hub.repos["me/bot"]["files"]["README.md"].decode()
    for text in (result["summary"], Path(result["report"]).read_text(), card):
        assert "training data" in text and not re.search("held.out", text, re.IGNORECASE)
    assert "model-index" not in card


def test_another_seed_scores_none_of_an_earlier_runs_training_rows(tmp_path):
    recipe = str(tiny.write_project(tmp_path, gate={"base": {}}))
    first = finetune(recipe, SLICE)
    with pytest.raises(BadInput, match=r"gate\.champion: .* was trained on [\d.]+% of this run's held-out rows"):
        finetune(recipe, SLICE | {"seed": 1})

    second = finetune(recipe, SLICE | {"seed": 1, "train.start_from": first["run_dir"], "gate": None})
    audit = second["data"]["eval"]
    assert audit["dropped"]["trained_on"] > 0
    assert len(runs.read_counts(second["run_dir"]).counts["loss"]) == audit["rows_used"] < audit["rows_read"]
    assert "dropped: trained_on" in Path(second["report"]).read_text()


def test_the_card_has_no_path_of_a_run_that_was_copied_out_of_its_store(tmp_path, hub):
    recipe = str(tiny.write_project(tmp_path))
    copied = shutil.copytree(finetune(recipe)["run_dir"], tmp_path / "kept")
    unchecked = {"gate": {"base": {}, "champion": {}}, "publish.repo": "me/bot"}
    finetune(recipe, {"train.start_from": str(copied), **unchecked})
    card = hub.repos["me/bot"]["files"]["README.md"].decode()
    assert "start_from: kept/checkpoints/6" in card
