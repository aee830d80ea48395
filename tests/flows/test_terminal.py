"""What the command says, beside its results."""

import subprocess
from importlib import metadata

import pytest

from tests import tiny
from tests.command import PODTUNE, podtune
from tpu_engine.recipe.overrides import reset_warnings

WRITTEN = {"train": {"steps": 6, "seed": 1}, "data": {"train": [{"source": "a", "split": "b"}]}, "model": {}}


def test_the_version_is_the_packages():
    assert subprocess.check_output([PODTUNE, "--version"], text=True).strip() == metadata.version("podtune")


@pytest.mark.parametrize(
    ("overrides", "dropped"),
    [
        ({"train": {"steps": 8}}, "train.seed"),
        ({"data.train.0": {"source": "c"}}, "data.train.0.split"),
        ({"train.steps": 8, "model.lora": {}, "gate": {}}, None),
        ({"train": {"steps": 8}, "train.seed": 2}, None),
    ],
)
def test_an_override_that_resets_other_keys_is_noticed(overrides, dropped):
    found = reset_warnings(WRITTEN, overrides)
    assert [f"recipe's {dropped} no longer" in sentence for sentence in found] == ([True] if dropped else [])


@pytest.mark.full
@pytest.mark.usefixtures("prefect_server")
def test_warnings_come_before_training_and_at_the_end(tmp_path):
    result = podtune("train", tiny.write_alignment(tmp_path, "sft"), settings={"train.time_limit": "0.001s"}, code=75)
    [sentence] = result["warnings"]
    before, _, after = result["stderr"].partition('"event": "step"')
    assert "preference pairs" in sentence and f"Warning: {sentence}" in before and f"Warning: {sentence}" in after
    assert podtune("runs", "list", "--store", tmp_path / "store")["warnings"] == []


@pytest.mark.full
@pytest.mark.usefixtures("prefect_server")
def test_an_error_does_not_pass_on_a_files_escape_codes(tmp_path):
    recipe = tiny.write_project(tmp_path)
    tiny.write_rows(tmp_path / "train.jsonl", [{"\x1b[2Jtitle\u202e": "a", "b": "c"}])
    said = podtune("data", recipe, code=2)
    assert "[2Jtitle" in said["stderr"] and not {"\x1b", "\u202e"} & set(said["stderr"] + said["error"])
