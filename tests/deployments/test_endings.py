"""How runs end, as Prefect's log, both of its UIs and a notification show it."""

import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import UUID

import pytest
from playwright.sync_api import expect
from prefect import get_client
from prefect.blocks.notifications import CustomWebhookNotificationBlock
from prefect.flow_engine import run_flow
from prefect.logging.handlers import APILogWorker
from prefect.logging.loggers import flow_run_logger
from prefect.states import Cancelled, Crashed, Pending

from flows.finetune import finetune
from flows.notifications import NOTIFY_AUTOMATION
from flows.pipeline import pipeline
from flows.retrain import retrain
from flows.stages import evaluate_flow
from flows.sweep import sweep
from tasks.reporting import markdown
from tests.browser import page_at
from tests.inprocess import podtune_here
from tests.tiny import write_project
from tests.waiting import wait_for
from tpu_engine.errors import PodtuneError

pytestmark = pytest.mark.full


@pytest.fixture
def notifications(deployed):
    """What a webhook on loopback gets once `podtune deploy --notify` has named its block."""
    received = []

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Webhook) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        CustomWebhookNotificationBlock(name="team", url=url, json_data={"text": "{{body}}"}).save("team")
        try:
            assert "give one of custom-webhook/team" in podtune_here("deploy", "--notify", "teem", code=2)["error"]
            podtune_here("deploy", "--notify", "team")
            podtune_here("deploy")  # It keeps the notifications.
            yield received
        finally:
            with get_client(sync_client=True) as client:
                for automation in client.read_automations_by_name(NOTIFY_AUTOMATION):
                    client.delete_automation(automation.id)
            CustomWebhookNotificationBlock.delete("team")
            server.shutdown()


def carry_out(deployed, flow, run_id):
    """Run a deployment's run in this process, by the call that a worker's process makes. Returns it, with its log."""
    with get_client(sync_client=True) as client:
        client.set_flow_run_state(UUID(run_id), Pending(), force=True)
        flow_run = client.read_flow_run(UUID(run_id))
    with contextlib.suppress(PodtuneError, ZeroDivisionError):
        run_flow(flow, flow_run, error_logger=flow_run_logger(flow_run))
    APILogWorker.drain_all()
    return {**deployed.api("GET", f"/flow_runs/{run_id}"), "log": deployed.logs(run_id)}


@pytest.mark.long
def test_each_ending_is_one_sentence_in_the_log_the_lists_and_a_notification(
    deployed, notifications, quick_flows, tmp_path
):
    recipe = str(write_project(tmp_path, name="endings"))

    def end(flow, overrides=None, recipe=recipe, **more):
        return carry_out(deployed, flow, deployed.start(flow.name, recipe=recipe, overrides=overrides, **more))

    failures = {
        "nowhere.yaml": end(finetune, recipe=str(tmp_path / "nowhere.yaml")),
        "did you mean": end(finetune, {"train.stepz": 3}),
        "missing.jsonl": end(finetune, {"data.train": [{"source": str(tmp_path / "missing.jsonl")}]}),
        "not finite": end(finetune, {"train.learning_rate": 1e30}),
        "the time limit": end(finetune, {"train.time_limit": 0.001, "train.steps": 5}),
        "Rejected by the gate": end(finetune, {"gate": {"max": {"loss": 0}}}),
        'as in {"train.learning_rate"': end(sweep),
    }
    for cause, run in failures.items():
        assert run["state_name"] == "Failed" and cause in run["state"]["message"], run["log"]
        assert "\n" not in run["state"]["message"]
        assert not re.search("Traceback|unexpected exception|--vary|--set|command", run["log"]), run["log"]

    trained, skipped = end(retrain), end(retrain)
    evaluated = end(evaluate_flow)
    swept = end(sweep, vary={"train.learning_rate": [1e-2, 1e30]})
    stopped, rejected = failures["the time limit"], failures["Rejected by the gate"]
    verdicts = [run["name"].partition(" · ")[2] for run in (stopped, rejected, trained, skipped, evaluated, swept)]
    tuned = re.search(r"The tuned model has (loss [\d.]+)", rejected["log"])[1]
    base = re.search(r"The base model has (loss [\d.]+)", evaluated["log"])[1]
    better = f"better, {tuned}"
    assert verdicts == ["stopped", f"rejected, {tuned}", better, "skipped", f"scored, {base}", better]
    assert "verdict:rejected" in rejected["tags"] and base in evaluated["state"]["message"]
    assert "Run 2 of 2: train.learning_rate=1e+30" in swept["log"] and f"=0.01 has {tuned}" in swept["log"]

    news = [*failures.values(), trained, evaluated, swept]
    wait_for(lambda: all(run["id"] in str(notifications) for run in news), 60)
    for run in news:
        (told,) = (text for text in notifications if run["id"] in text)
        assert told.startswith(f"{run['name']}\n{run['state_name']}: {run['state']['message']}\n")
    assert sum(text.startswith("endings") for text in notifications) == len(news) - 2  # Two have no recipe to name.

    with page_at(deployed.server.url) as page:
        page.set_viewport_size({"width": 1280, "height": 1400})
        pages = {
            f"/deployments/deployment/{deployed.id()}?tab=Runs": (stopped, rejected),
            f"/deployments/deployment/{deployed.id('retrain')}?tab=Runs": (trained, skipped),
            "/runs?state=Failed": (stopped, rejected),
            "/v2/runs?state=Failed": (stopped, rejected),
        }
        for number, (path, listed) in enumerate(pages.items()):
            page.goto(deployed.server.url + path)
            for run in listed:
                expect(page.get_by_text(run["name"]).first).to_be_visible(timeout=30_000)
            page.screenshot(path=tmp_path / f"list-{number}.png")

    (tmp_path / "train.jsonl").unlink()  # A retry that ends otherwise does not keep the earlier verdict.
    again = carry_out(deployed, finetune, rejected["id"])
    assert again["name"] == rejected["name"].partition(" · ")[0] and "verdict:rejected" not in again["tags"]


def test_a_run_that_was_cancelled_or_killed_is_told_of_by_the_server(deployed, notifications):
    ends = {deployed.start(recipe="unread"): end for end in (Cancelled(message="By a user."), Crashed(message="Lost."))}
    with get_client(sync_client=True) as client:
        for run_id, end in ends.items():
            client.set_flow_run_state(UUID(run_id), end, force=True)
        wait_for(lambda: all(run_id in str(notifications) for run_id in ends), 60)
        for run_id, end in ends.items():
            (told,) = (text for text in notifications if run_id in text)
            assert f"\n{end.name}: {end.message}\n" in told
            client.delete_flow_run(UUID(run_id))  # A crashed run is scheduled again, and no worker may find it.


def test_a_fault_of_no_known_cause_keeps_its_traceback(deployed):
    @pipeline("finetune")
    def faulty(recipe: str):
        return 1 / 0

    assert "Traceback" in carry_out(deployed, faulty, deployed.start(recipe="faulty"))["log"]


TEXTS = [
    "#1",
    "gs://bucket/runs/a_b/_c_",
    "<img src=x> <b>bold</b> &amp; &#35; a < b",
    "![a](b) [c](https://example.com/_d_) www.example.com/_e_ me@example.com",
    r"*a* **b** `c` ~~d~~ $e$ \(f\) \| g | h",
    "- 1. item",
    "12. item",
]


@pytest.mark.parametrize("ui", ["", "/v2"])
def test_artifacts_show_users_text_as_it_was_typed(deployed, ui, tmp_path):
    table = markdown.table(["text"], [[text] for text in TEXTS])
    source = "\n\n".join([*map(markdown.text, TEXTS), table])
    artifact = deployed.api("POST", "/artifacts/", {"type": "markdown", "data": source})["id"]
    with page_at(deployed.server.url) as page:
        page.goto(f"{deployed.server.url}{ui}/artifacts/artifact/{artifact}")
        expect(page.get_by_role("cell")).to_have_text(TEXTS, timeout=30_000)
        for text in TEXTS:
            expect(page.get_by_text(text, exact=True)).to_have_count(2, timeout=30_000)
        page.screenshot(path=tmp_path / "artifact.png")
