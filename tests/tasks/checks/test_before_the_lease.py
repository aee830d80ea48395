"""What would fail on the hosts, or after training, is refused before any host is asked for."""

import pytest
from huggingface_hub import constants

from flows.stages import train_flow
from tasks.checks import store_access
from tasks.checks.host_libraries import check_libraries
from tasks.checks.hub_access import check_access, storage_warning
from tasks.checks.pinning import pin_recipe
from tasks.dispatch.launch import libraries
from tests import tiny
from tests.engine import Engine
from tests.standins.tpu_api import TPU
from tpu_engine.errors import BadInput
from tpu_engine.methods.user_imports import user_functions
from tpu_engine.recipe import load_recipe
from tpu_engine.recipe.compute import Compute
from tpu_engine.recipe.schema import Publish
from tpu_engine.storage import disk
from tpu_engine.worker.readiness import check_ready

ON_SLICE = {"target": "tpu", "tpu": TPU}


@pytest.mark.parametrize(
    ("repo", "scopes", "message"),
    [
        ("bot", None, None),
        ("writers/bot", None, None),
        ("me/bot", ["me"], None),
        ("me/bot", ["me/other"], "fine-grained token may not write to me/bot"),
        ("readers/bot", None, "me may not create readers/bot"),
        ("strangers/bot", None, "me may not create strangers/bot"),
        ("writers/locked", None, "may not write to writers/locked"),
    ],
)
def test_a_tokens_right_to_write(hub, monkeypatch, repo, scopes, message):
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    hub.scopes, hub.read_only = scopes, {"writers/locked"}
    hub.create("writers/locked", private=True)
    if message:
        with pytest.raises(BadInput, match=message):
            check_access(Publish(repo=repo))
    else:
        check_access(Publish(repo=repo))
    assert list(hub.repos) == ["writers/locked"]


def test_a_free_accounts_private_storage(hub, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    assert "takes at least 141" in storage_warning(Publish(repo="bot"), 141 * 10**9)
    assert not storage_warning(Publish(repo="me/bot", private=False), 141 * 10**9)
    assert not storage_warning(Publish(repo="me/bot"), 16 * 10**9)
    hub.create("me/bot", private=True)
    hub.repos["me/bot"]["used"] = 96 * 10**9
    assert "me/bot holds 96" in storage_warning(Publish(repo="me/bot"), 16 * 10**9)


def test_a_store_that_cannot_be_written(tmp_path, gcs, gcs_server):
    (tmp_path / "file").touch()
    gcs_server.refuse = lambda url: 403
    for root in (f"{tmp_path}/file/store", gcs):
        with pytest.raises(BadInput, match="store: cannot write"):
            store_access.check_writable(root)


def test_disks_without_room(tmp_path, gcs, quick_flows, monkeypatch):
    recipe = tiny.write_project(tmp_path)
    monkeypatch.setenv("PODTUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(disk, "free_bytes", lambda folder: 1000)
    with pytest.raises(BadInput, match="a checkpoint and the export need at least"):
        train_flow(str(recipe))
    engine = Engine(recipe, {"store": gcs, "compute": ON_SLICE})
    monkeypatch.setenv("PODTUNE_CACHE", str(tmp_path / "host"))
    with pytest.raises(BadInput, match=r"the prepared data needs .* on each host"):
        check_ready(engine.job("train"))
    monkeypatch.setattr(store_access, "SLICE_FREE_BYTES", 1000)
    with pytest.raises(BadInput, match="each host keeps a copy"):
        store_access.check_room(engine.job("train"), pin_recipe(engine.recipe))


def test_an_import_that_the_hosts_lack(tmp_path, gcs):
    recipe = tiny.write_alignment(tmp_path, "grpo", store=gcs, compute=ON_SLICE)

    def check(source, packages=()):
        (tmp_path / "rewards.py").write_text(source + tiny.REWARDS)
        pinned = pin_recipe(load_recipe(recipe, {"compute.packages": list(packages)}))
        check_libraries(pinned, user_functions(pinned.recipe))

    check("import json, numpy\ntry:\n    import absent\nexcept ImportError:\n    pass\n")
    check("import hypothesis\n", ["hypothesis"])
    with pytest.raises(BadInput, match="imports hypothesis, which the hosts lack: list hypothesis=="):
        check("import hypothesis\n")
    with pytest.raises(BadInput, match=r"does not meet numpy<1 \(it has"):
        check("", ["numpy<1"])


def test_a_host_checks_functions_and_tasks_before_it_trains(tmp_path):
    recipe = tiny.write_project(tmp_path)
    (tmp_path / "metric.py").write_text("def score(completions):\n    import absent\n")
    with pytest.raises(BadInput, match="imports absent, which is not installed"):
        check_ready(Engine(recipe, {"evaluate.metrics": [f"{tmp_path}/metric.py:score"]}).job("train"))
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/a.yaml").write_text("task: choose\n")
    with pytest.raises(BadInput, match="has no task 'chose'; did you mean 'choose'"):
        check_ready(Engine(recipe, {"evaluate": {"tasks": ["chose"], "task_folder": f"{tmp_path}/tasks"}}).job("train"))


@pytest.mark.parametrize("entry", ["-e .", "a; " + "(" * 50, "a @ https://me:secret@h/a.zip", "a @ https://h/a?secret"])
def test_a_requirement_is_no_option_and_holds_no_secret(tmp_path, entry):
    with pytest.raises(BadInput, match=r"compute\.packages") as refusal:
        load_recipe(tiny.write_project(tmp_path, compute={"packages": [entry]}))
    assert "secret" not in str(refusal.value).replace(str(tmp_path), "")


def test_hosts_get_the_harness_only_for_tasks(tmp_path):
    recipe = tiny.write_project(tmp_path)
    for tasks in ([], ["piqa"]):
        extras = libraries.extras_for(load_recipe(recipe, {"evaluate.tasks": tasks}))
        assert (b"lm-eval==" in libraries.installation_files(Compute(), extras)["requirements.txt"]) == bool(tasks)
