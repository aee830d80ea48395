"""Deployed runs, with a real server and worker."""

import contextlib
import datetime
import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.inprocess import podtune_here
from tests.tiny import write_project
from tests.waiting import wait_for
from tpu_engine.storage import runs, store

pytestmark = pytest.mark.full
ROOT = Path(__file__).parents[2]
FLOWS = {"finetune", "convert", "prepare", "train", "evaluate", "export", "publish", "sweep", "reap"}


def prefect(*words, **options):
    done = subprocess.run([sys.executable, "-m", "prefect", *words], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def results(folder):
    return [store.read_json(f"{folder}/{name}") for name in store.files(str(folder)) if name.endswith("/result.json")]


def test_deploying_again_either_way_changes_nothing_but_what_is_asked(deployed):
    def snapshot():
        deployments = deployed.api("POST", "/deployments/filter", {})
        names = {flow["id"]: flow["name"] for flow in deployed.api("POST", "/flows/filter", {})}
        queues = deployed.api("POST", "/work_pools/podtune/queues/filter", {})
        return (
            {names[d["flow_id"]]: (d["id"], d["work_queue_name"], len(d["schedules"])) for d in deployments},
            [automation["id"] for automation in deployed.api("POST", "/automations/filter", {})],
            {queue["name"]: queue["concurrency_limit"] for queue in queues if queue["name"] != "default"},
        )

    deployments, automations, limits = snapshot()
    assert set(deployments) >= FLOWS and deployments["reap"][1:] == ("upkeep", 1)
    assert len(automations) == 2 and limits == {"runs": 4, "upkeep": 2}
    podtune_here("deploy", "--limit", 7)
    prefect("--no-prompt", "deploy", "--all", cwd=ROOT)
    assert snapshot() == (deployments, automations, {"runs": 7, "upkeep": 2})
    deployed.api("POST", f"/deployments/{deployed.id('reap')}/pause_deployment")


def test_deploying_again_keeps_what_the_user_saved(deployed):
    paths = [f"/deployments/{deployed.id(flow)}" for flow in ("finetune", "reap")]
    first = deployed.api("GET", paths[0])
    variables = {"env": {**first["job_variables"]["env"], "MINE": "1"}, "stream_output": False}
    saved = {"parameters": {"recipe": "mine.yaml", "overrides": {"train.steps": 9}}, "job_variables": variables}
    deployed.api("PATCH", paths[0], {**saved, "paused": True, "entrypoint": "flows.moved.finetune"})
    (nightly,) = deployed.api("POST", f"{paths[0]}/schedules", [{"schedule": {"cron": "0 3 * * *"}}])
    (quarterly,) = deployed.api("GET", f"{paths[1]}/schedules")
    deployed.api("PATCH", f"{paths[1]}/schedules/{quarterly['id']}", {"schedule": {"cron": "7 * * * *"}})
    deployed.api("PATCH", paths[1], {"parameters": {"project": "p"}})
    try:
        (warning,) = podtune_here("deploy")["warnings"]
        finetune, reap = (deployed.api("GET", path) for path in paths)
    finally:
        deployed.api("DELETE", f"{paths[0]}/schedules/{nightly['id']}")
        deployed.api("PATCH", paths[0], {key: first[key] for key in (*saved, "paused", "entrypoint")})
        deployed.api("PATCH", paths[1], {"parameters": {}})
    assert {key: finetune[key] for key in saved} == saved
    assert finetune["paused"] and [each["id"] for each in finetune["schedules"]] == [nightly["id"]]
    assert finetune["entrypoint"] == "flows.finetune.finetune"
    assert reap["paused"] and reap["parameters"] == {"project": "p"}
    assert [each["schedule"]["cron"] for each in reap["schedules"]] == ["7 * * * *"]
    assert "reap/default is paused" in warning


@contextlib.contextmanager
def command_lines(*roots):
    """The arguments of every process seen below these, sampled while the block runs."""
    seen, done = set(), threading.Event()

    def sample():
        while not done.wait(0.1):
            for process in (child for root in roots for child in psutil.Process(root.pid).children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    seen.add(" ".join(process.cmdline()))

    (thread := threading.Thread(target=sample)).start()
    try:
        yield seen
    finally:
        done.set()
        thread.join()


@pytest.mark.long
def test_one_process_and_two_hosts_agree_and_no_token_is_left_anywhere(
    deployed, start_worker, cluster, gcs, hub, tmp_path, monkeypatch
):
    from prefect.blocks.system import Secret

    canaries = {"hf-token": "hf_CanaryCanaryCanary0123456789", "wandb-api-key": "c0ffee" * 6 + "c0de"}
    canaries["judge-api-key"] = "JudgeCanary0123456789"
    hub.token = canaries["hf-token"]
    monkeypatch.delenv("HF_TOKEN")
    worker, recipe = start_worker(), write_project(tmp_path)

    watch = ["deployment", "run", "finetune/default", "-p", f"recipe={recipe}", "--watch", "--watch-interval", "1"]
    assert "finished successfully" in prefect(*watch)
    (alone,) = results(tmp_path / "store")

    name = 'it\'s "a b" $(echo no)'
    overrides = {"name": name, "store": gcs, "compute": cluster.compute(), "wandb": {}, "publish.repo": "me/tiny"}
    overrides["compute.secrets"] = ["JUDGE_API_KEY"]
    try:
        for block, token in canaries.items():
            Secret(value=token).save(block)
        with command_lines(worker.process, *(host.sshd for host in cluster.hosts)) as seen:
            run = deployed.start(recipe=str(recipe), overrides=overrides)
            job = wait_for(lambda: cluster.hosts[1].jobs() or deployed.state(run) == "FAILED", pause=0.2)
            assert job is not True, deployed.logs(run)
            variables = ("HF_TOKEN", "WANDB_API_KEY", "JUDGE_API_KEY")
            assert [job[0].environ()[variable] for variable in variables] == [*canaries.values()]
            deployed.expect(run, "COMPLETED")
    finally:
        for block in canaries:
            Secret.delete(block)

    (together,) = results(gcs)
    assert f"/runs/{name}/" in together["run_dir"]
    losses = [[row["loss"] for row in runs.read_metrics(result["run_dir"])] for result in (alone, together)]
    assert len(losses[0]) == 6
    print("largest difference in loss:", np.abs(np.subtract(*losses)).max())
    np.testing.assert_allclose(*losses, atol=1e-4, rtol=0)
    assert together["eval"]["tuned"]["loss"] == pytest.approx(alone["eval"]["tuned"]["loss"], abs=1e-4)
    wait_for(lambda: "on host0, host1" in (logs := deployed.logs(run)) and "step 6/6" in logs, pause=0.5)
    wait_for(lambda: not cluster.processes())

    folders = [deployed.server.home, tmp_path, *(host.home for host in cluster.hosts)]
    texts = {str(p): p.read_bytes() for f in folders for p in f.rglob("*") if p.is_file() and "/ui/" not in str(p)}
    texts |= {name: store.read_bytes(f"{gcs}/{name}") for name in store.files(gcs)}
    texts |= {"argv": "\n".join(seen).encode(), **hub.repos["me/tiny"]["files"]}
    assert b"tpu_engine.worker.agent follow" in texts["argv"] and "README.md" in texts
    assert all(any(place.endswith(end) for place in texts) for end in ("prefect.db", "worker.log", "/log", ".wandb"))
    assert not [place for place, text in texts.items() if any(token.encode() in text for token in canaries.values())]


def test_a_schedule_fires_a_run_whose_relative_paths_last(deployed, start_worker, tmp_path):
    worker = start_worker()
    write_project(worker.home / "nightly", data={"eval": []})
    soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=1)
    parameters = {"recipe": "nightly/recipe.yaml"}
    for_once = f"DTSTART:{soon + datetime.timedelta(seconds=20):%Y%m%dT%H%M%S}Z\nRRULE:FREQ=MINUTELY;COUNT=10"
    path = f"/deployments/{deployed.id()}/schedules"
    (schedule,) = deployed.api("POST", path, [{"schedule": {"rrule": for_once}, "parameters": parameters}])
    try:
        fired = wait_for(lambda: [r for r in deployed.runs_of(parameters["recipe"]) if r["start_time"]], pause=0.5)
    finally:
        deployed.api("DELETE", f"{path}/{schedule['id']}")
    assert fired[0]["auto_scheduled"]
    deployed.expect(fired[0]["id"], "COMPLETED")
    assert Path(results(worker.home / "nightly" / "store")[0]["model_dir"], "config.json").exists()


def replace_text(page, editor, text):
    """The JSON editor may redraw between two keys, and lose the selection."""
    editor.press("ControlOrMeta+a")
    page.keyboard.insert_text(text)
    page.wait_for_timeout(500)
    return editor.inner_text().strip() == text


def submit(page):
    """The new run, or False if the server's SQLite was busy."""
    with page.expect_response("**/create_flow_run") as created:
        page.get_by_role("button", name="Submit").click()
    return created.value.status != 503 and created.value.json()


def test_the_form_in_the_ui_starts_a_run(deployed, start_worker, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    start_worker()
    recipe, overrides = write_project(tmp_path), {"train.steps": 3}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.set_default_timeout(120_000)
        page.route(lambda url: not url.startswith(deployed.server.url), lambda route: route.abort())
        page.goto(f"{deployed.server.url}/v2/deployments/deployment/{deployed.id()}/run")
        fields = page.get_by_role("tabpanel", name="Form").get_by_role("textbox")
        expect(fields.first).to_have_value("quickstart", timeout=120_000)
        fields.first.fill(str(recipe))
        expect(fields.last).to_have_text("null", timeout=120_000)
        wait_for(lambda: replace_text(page, fields.last, json.dumps(overrides)))
        run = wait_for(lambda: submit(page), pause=1)
        deployed.expect(run["id"], "COMPLETED")
        (result,) = results(tmp_path / "store")
        assert result["train"]["steps"] == 3
        for width in (390, 1280):
            page.set_viewport_size({"width": width, "height": 900})
            page.goto(f"{deployed.server.url}/v2/runs/flow-run/{run['id']}?tab=Details")
            expect(page.get_by_text(f"tiny ({run['name']})").first).to_be_visible(timeout=60_000)
            expect(page.get_by_text(result["summary"]).first).to_be_attached(timeout=60_000)
            page.screenshot(path=tmp_path / f"run-{width}.png")
        browser.close()
