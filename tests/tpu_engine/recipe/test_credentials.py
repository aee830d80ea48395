"""No secret in `compute.env` is stored, and what was stored with one still opens."""

import time
from unittest.mock import Mock

import pytest
import yaml

from tasks.dispatch.leases import lease
from tpu_engine.errors import BadInput
from tpu_engine.recipe.reader import make_recipe
from tpu_engine.storage import runs, store
from tpu_engine.training.trackers import WandbTracker

SECRETS = [
    "postgres://me:canary@db:5432/rewards",
    "redis://:canary@cache",
    "http://me:can/ary#canary@proxy:3128",
    "https://canary@git.example.com/repo",
    "https://a.example/simple https://me:canary@b.example/simple",
    "me:canary@proxy:3128",
    "me:canary@tcp(db)/rewards",
    "https://judge.example/v1?token=canary",
    "https://judge.example/v1?a=1&api_key=canary",
    "https://bucket.example/file?X-Goog-Signature=canary",
    "https://blob.example/file?sv=1&sig=canary",
    "host=db user=me password=canary",
    "Server=db;Uid=me;Pwd=canary;",
    "AccountName=me;AccountKey=canary+canary==",
    '{"client_secret": "canary"}',
    "--user me --password canary",
    "-Dproxy.password=canary",
    "Authorization: Bearer canary.canary",
    "x-api-key=canary-canary",
    "hf_" + "canary" * 6,
    "-----BEGIN RSA PRIVATE KEY-----\ncanary",
]
SETTINGS = [
    "--xla_tpu_scoped_vmem_limit_kib=98304 --xla_disable_hlo_passes=fusion --xla_dump_hlo_pass_re=.*",
    "http://proxy:3128",
    "https://registry.example:8443/@scope/name?version=2",
    "git+ssh://git@git.example.com/repo@main",
    "postgres://me@db/rewards",
    "me@example.com",
    "python:3.12@sha256:0123",
    "/opt/secret:/opt/token:/opt/sk-learn-models-of-last-year",
    "max_split_size_mb:128,eos_token=</s>,sort_key=name,bypass=1",
]


def recipe_with(env, **more):
    return make_recipe({"model": {"source": "/none"}, "compute": {"env": env}, **more}, {}, "r.yaml")


@pytest.mark.parametrize("env", [*({"EXTRA": value} for value in SECRETS), {"DB_PASS": "canary"}, "PASS=canary"])
def test_a_secret_is_refused_and_not_repeated(env):
    with pytest.raises(BadInput, match=r"compute\.env") as refusal:
        recipe_with(env)
    assert "canary" not in str(refusal.value)


def test_settings_that_look_alike_are_kept():
    env = {f"SETTING_{number}": value for number, value in enumerate(SETTINGS)}
    env |= {"GOOGLE_APPLICATION_CREDENTIALS": "/etc/key.json", "TOKENIZERS_PARALLELISM": "false"}
    assert recipe_with(env).compute.env == env


def test_a_run_and_a_lease_that_were_stored_with_a_secret_open_without_it(tmp_path):
    recipe = recipe_with({"PLAIN": "1"}, store=str(tmp_path))
    values = recipe.model_dump(mode="json")
    values["compute"]["env"]["DATABASE"] = SECRETS[0]
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(values, sort_keys=False))
    assert runs.read_recipe(str(tmp_path)).model_dump() == recipe.model_dump()
    record = {"format": 1, "run_dir": str(tmp_path), "holder": "a:b", "renewed": time.time()}
    store.write_json(f"{tmp_path}/lease.json", record | {"compute": values["compute"]})
    assert lease.read(f"{tmp_path}/lease.json").compute.env == {"PLAIN": "1"}


def test_wandb_gets_no_variable(tmp_path, monkeypatch):
    monkeypatch.setattr("wandb.init", init := Mock())
    WandbTracker(recipe_with({"EXTRA": "canary"}, wandb={"project": "p"}), str(tmp_path)).start()
    assert init.call_args.kwargs["config"]["compute"]["target"] == "local"
    assert "canary" not in str(init.call_args)
