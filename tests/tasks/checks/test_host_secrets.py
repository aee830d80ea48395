"""A secret that the hosts would lack is found out on this machine."""

import json
import os

import pytest

from tasks.checks.host_secrets import check_secrets
from tasks.checks.pinning import pin_recipe
from tasks.dispatch.launch.tokens import withheld_secrets
from tasks.pin import pin
from tests import tiny
from tests.engine import Engine
from tests.standins.tpu_api import TPU
from tpu_engine.errors import BadInput
from tpu_engine.recipe import load_recipe
from tpu_engine.recipe.compute import Compute

ON_SLICE = {"target": "tpu", "tpu": TPU}


@pytest.fixture(autouse=True)
def _restored_environment(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "")  # An empty value counts as none, and what a block puts there is undone.


def test_a_listed_secret_comes_from_the_environment_or_a_block_or_is_refused(prefect_server, tmp_path, monkeypatch):
    from prefect.blocks.system import Secret

    monkeypatch.setenv("SIGNER_KEY", "")
    recipe = load_recipe(tiny.write_project(tmp_path, compute={"secrets": ["JUDGE_API_KEY", "SIGNER_KEY"]}))
    monkeypatch.setenv("JUDGE_API_KEY", "from the environment")
    with pytest.raises(BadInput, match=r"^compute\.secrets: SIGNER_KEY has no value.* block named signer-key$"):
        pin.fn(recipe, "train")
    pin.fn(recipe, "prepare")  # It starts no job that could need one.
    Secret(value={"id": "from a block"}).save("signer-key")
    try:
        pin.fn(recipe, "train")
    finally:
        Secret.delete("signer-key")
    assert json.loads(os.environ["SIGNER_KEY"]) == {"id": "from a block"}


def test_code_that_reads_an_unlisted_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "canary")
    recipe = tiny.write_alignment(tmp_path, "grpo")
    (tmp_path / "judge.py").write_text("import os\nNAME = 'JUDGE_API_KEY'\nKEY = os.getenv(NAME)\n")
    (tmp_path / "rewards.py").write_text("import judge\n" + tiny.REWARDS)

    def check(**compute):
        return check_secrets(pin_recipe(load_recipe(recipe, {"compute": compute})))

    for compute in (ON_SLICE, ON_SLICE | {"target": "local"}, {"processes": 2}):
        with pytest.raises(BadInput, match=r"judge\.py reads JUDGE_API_KEY, .* list it in compute\.secrets"):
            check(**compute)
        assert check(**compute, secrets=["JUDGE_API_KEY"]) == []
    (warning,) = check(target="ssh", hosts=["a"])
    assert "reads JUDGE_API_KEY" in warning
    assert check(target="local") == []


def test_a_rehearsal_keeps_its_tokens_its_settings_and_its_way_out(monkeypatch):
    login = "http://me:canary@127.0.0.1:9"
    variables = {"HF_TOKEN": "canary", "ftp_proxy": login, "PLAIN": "1", "DATABASE": login, "JUDGE_API_KEY": "canary"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert variables.keys() & withheld_secrets(Compute(processes=2)) == {"DATABASE", "JUDGE_API_KEY"}
    assert withheld_secrets(Compute()) == []


def test_secrets_and_a_price_rename_no_run(tmp_path):
    recipe = tiny.write_project(tmp_path)
    assert Engine(recipe, {"compute": {"secrets": ["JUDGE_API_KEY"], "price": 1.2}}).dir == Engine(recipe).dir
