import json
import re
import time
from pathlib import Path

import pytest
import yaml

from tests import tiny
from tests.browser import page_at
from tests.command import podtune
from tests.inprocess import podtune_here
from tests.waiting import wait_for

MARKUP = "<img src=x onerror=alert(1)> **b**"


@pytest.mark.full
@pytest.mark.long
def test_four_ticks_and_a_rollback(tmp_path, hub, deployed, start_worker, quick_flows):
    """The ticks are a worker's, with real jobs. The commands between them run in this process."""
    sections = {"evaluate": {"prompts": [MARKUP], "max_new_tokens": 4}, "publish": {"repo": "me/bot"}}
    recipe = tiny.write_project(tmp_path, train={"steps": None, "epochs": 2, "save_every": 100}, **sections)
    assert "--cron" in podtune("retrain", recipe, "--cron", "every day", code=2)["error"]
    hour = (time.gmtime().tm_hour + 12) % 24
    assert podtune_here("retrain", recipe, "--cron", f"0 {hour} * * *")["deployment"] == "retrain/tiny"
    deployment = deployed.api("GET", "/deployments/name/retrain/tiny")
    worker = start_worker()

    def tick():
        """The schedule's own next run, brought forward."""
        query = {
            "deployments": {"id": {"any_": [deployment["id"]]}},
            "flow_runs": {"state": {"type": {"any_": ["SCHEDULED"]}}},
        }
        run = wait_for(lambda: deployed.api("POST", "/flow_runs/filter", query), pause=0.5)[0]
        assert run["auto_scheduled"]
        now = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2020-01-01T00:00:00Z"}}
        deployed.api("POST", f"/flow_runs/{run['id']}/set_state", {"state": now, "force": True})
        wait_for(lambda: deployed.state(run["id"]) in ("COMPLETED", "FAILED", "CRASHED"), 500, pause=0.5)
        print(deployed.logs(run["id"]))
        ended = deployed.api("GET", f"/flow_runs/{run['id']}")
        return {**ended["state"], "verdict": ended["name"].partition(" · ")[2].partition(",")[0]}

    def on_hub():
        return hub.repos["me/bot"]["files"]["model.safetensors"]

    def listed():
        return podtune_here("runs", "list", "--store", recipe)["runs"]

    assert tick()["name"] == "Completed"
    first = on_hub()
    assert tick()["verdict"] == "skipped"
    tiny.write_rows(tmp_path / "train.jsonl", tiny.chat_rows(120))
    assert tick()["name"] == "Completed"
    second, repo = on_hub(), hub.repos["me/bot"]
    tiny.write_rows(tmp_path / "train.jsonl", [row | {"completion": MARKUP} for row in tiny.chat_rows(30)])
    podtune_here(
        "retrain", recipe, "--cron", f"30 {hour} * * *"
    )  # Prefect schedules three runs ahead, and they are used up.
    [schedule] = deployed.api("GET", "/deployments/name/retrain/tiny")["schedules"]
    assert schedule["schedule"]["cron"] == f"30 {hour} * * *"
    rejection = tick()
    assert (rejection["name"], rejection["verdict"]) == ("Failed", "rejected")
    assert "the champion's is" in rejection["message"]
    assert not re.search("Traceback|unexpected exception", worker.log.read_text())
    assert on_hub() == second != first and list(repo["tags"].values()) == repo["commits"] and len(repo["commits"]) == 2

    runs = listed()
    assert [(run["status"], run["champion"]) for run in runs] == [
        ("completed", False),
        ("completed", True),
        ("rejected", False),
    ]
    card = yaml.safe_load(repo["files"]["README.md"].decode().split("---")[1])
    assert {m["type"]: m["value"] for m in card["model-index"][0]["results"][0]["metrics"]} == runs[1]["scores"]
    rejected = podtune_here("run", recipe, settings={"gate": {}}, code=3)
    assert rejected["stages"]["evaluate"] == "cached" and Path(rejected["model_dir"], "model.safetensors").exists()
    assert rejected["eval"]["champion"]["loss"] == pytest.approx(runs[1]["scores"]["loss"], abs=1e-5)
    assert podtune_here("publish", recipe, settings={"gate": {}}, code=3) and len(repo["commits"]) == 2
    compared = podtune_here("runs", "compare", runs[0]["id"], "tiny", "--store", recipe)
    assert compared["paired"] and compared["scores"]["loss"]["interval"][1] < 0

    with page_at(Path(rejected["report"]).as_uri()) as page:
        assert MARKUP in page.locator("pre mark").inner_text() and page.get_by_role("cell", name=MARKUP).count() == 1
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [460, 460]
        assert page.locator(".status").inner_text() == "rejected"

    assert podtune_here("runs", "rollback", "tiny", "--store", recipe)["champion"] == runs[0]["id"]
    assert on_hub() == first and podtune_here("retrain", recipe)["status"] == "skipped"
    podtune_here("runs", "prune", "--keep", "0", "--store", recipe)
    assert [run["id"] for run in listed()] == [runs[0]["id"]]

    tiny.write_rows(tmp_path / "train.jsonl", tiny.chat_rows(60))
    result = podtune_here("retrain", recipe, "--start", "champion")
    assert result["eval"]["base"]["loss"] == pytest.approx(runs[0]["scores"]["loss"], abs=1e-5)
    assert (
        json.loads(Path(result["run_dir"]).with_name("champion.json").read_text())["champions"][-1] in result["run_dir"]
    )
