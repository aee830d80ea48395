import json
import socket

import pytest

from tests import tiny
from tests.command import podtune
from tests.inprocess import podtune_here
from tpu_engine.errors import BadInput
from tpu_engine.models.spec.config import read_config

pytestmark = pytest.mark.usefixtures("prefect_server")

CASES = {
    "misspelt key": ({"train.learning_rat": 1}, "did you mean 'learning_rate'"),
    "pattern in a path": ({"name": "bot [v2]"}, "[ ] * ?"),
    "missing file": ({"data.train.0.source": "./nope.jsonl"}, "nope.jsonl"),
    "mesh against devices": ({"compute.mesh": {"dp": 3}}, "does not divide the 1 device"),
    "mesh against heads": ({"compute.mesh": {"tp": 3}, "compute.devices_per_process": 3}, "8 attention heads"),
    "unknown LoRA target": ({"model.lora.targets": ["query"]}, "q_proj"),
    "public repository": ({"publish.repo": "me/public"}, "is public"),
}


def refused(recipe, settings=None, command=podtune_here):
    result = command("run", recipe, settings=settings, code=2)
    assert result["error"] in result["stderr"] and not recipe.with_name("store").exists()
    return result["error"]


@pytest.mark.parametrize("case", CASES)
def test_the_cause_is_named_before_any_weights_load(tmp_path, hub, case):
    hub.create("me/public", private=False)
    assert CASES[case][1] in refused(tiny.write_project(tmp_path), CASES[case][0])


def test_a_model_that_the_hub_lacks_is_named(tmp_path, hub):
    assert "nobody/nothing" in refused(tiny.write_project(tmp_path), {"model.source": "nobody/nothing"}, podtune)


def test_an_unsupported_model_is_refused(tmp_path):
    recipe = tiny.write_project(tmp_path)
    tiny.write_model(tmp_path / "model", rope_scaling={"type": "dynamic", "factor": 2.0})
    assert "dynamic" in refused(recipe)


@pytest.mark.parametrize(
    ("key", "value"), [("model_type", "mamba"), ("hidden_act", "mish"), ("quantization_config", {"bits": 4})]
)
def test_an_unsupported_setting_is_named(tmp_path, key, value):
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIG | {key: value}))
    with pytest.raises(BadInput, match=key):
        read_config(str(tmp_path / "config.json"))


@pytest.mark.parametrize(("token", "cause"), [("", "no Hub token"), ("hf_wrong", "rejects the token")])
def test_a_missing_or_wrong_token_is_found_before_training(tmp_path, hub, monkeypatch, token, cause):
    monkeypatch.setenv("HF_TOKEN", token)
    assert cause in refused(tiny.write_project(tmp_path, publish={"repo": "me/bot"}))


@pytest.mark.full
def test_a_hub_that_cannot_be_reached_is_named(tmp_path, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        said = podtune("run", tiny.write_project(tmp_path), settings={"model.source": "some/model"}, code=1)["stderr"]
    assert "cannot reach 127.0.0.1" in said and "Traceback" not in said
