"""A Prefect server or a W&B service that fails or hangs costs a run a warning and nothing else."""

import json
import re
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import Mock

import pytest
from prefect.settings import (
    PREFECT_API_URL,
    PREFECT_CLIENT_CSRF_SUPPORT_ENABLED,
    PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED,
    temporary_settings,
)

from flows.register import register
from tests.command import command_line, podtune
from tests.tiny import write_alignment, write_project
from tests.waiting import kill_tree, wait_for
from tpu_engine.errors import BadInput
from tpu_engine.recipe import load_recipe
from tpu_engine.storage import runs, store
from tpu_engine.training import metrics, trackers


@pytest.fixture
def start(prefect_gateway, tmp_path):
    """Starts a command, and returns once it has printed `moment`."""
    commands = []

    def start(*words, moment):
        with (tmp_path / "stderr").open("w") as log:
            commands.append(subprocess.Popen(command_line(*words), stdout=subprocess.PIPE, stderr=log))
        wait_for(lambda: moment in (tmp_path / "stderr").read_text() or commands[0].poll() is not None)
        return commands[0]

    yield start
    for command in commands:
        kill_tree(command)


def ending(command, folder, code, seconds):
    began = time.monotonic()
    printed, _ = command.communicate(timeout=seconds)
    print(f"ended after {time.monotonic() - began:.0f} s")
    assert command.returncode == code, (folder / "stderr").read_text()
    return json.loads(printed)


@pytest.mark.full
def test_a_run_finishes_without_a_server_that_hangs(start, prefect_gateway, gcs, tmp_path):
    command = start("run", write_project(tmp_path, store=gcs), moment="train: starting")
    prefect_gateway.hang()
    result = ending(command, tmp_path, 0, seconds=150)
    assert [warning for warning in result["warnings"] if "Prefect server" in warning]
    assert store.read_json(f"{result['run_dir']}/result.json")["status"] == result["status"] == "completed"
    assert not store.files(f"{gcs}/leases")


@pytest.mark.full
def test_a_chain_goes_on_to_its_next_run_without_a_server_that_was_killed(start, prefect_gateway, tmp_path):
    small = {"data": {"eval": []}, "train": {"steps": 2}}
    recipes = write_project(tmp_path / "sft", **small), write_alignment(tmp_path / "dpo", "dpo", **small)
    command = start("align", *recipes, moment="train: starting")
    prefect_gateway.kill()
    result = ending(command, tmp_path, 0, seconds=200)
    assert [warning for warning in result["warnings"] if "Prefect server" in warning]
    assert all(Path(run["model_dir"], "config.json").exists() for run in result["chain"].values())


@pytest.mark.full
def test_sigterm_works_without_the_server(start, prefect_gateway, tmp_path):
    recipe = write_project(tmp_path, train={"steps": 10**6, "save_every": 10**6}, data={"eval": []})
    command = start("run", recipe, moment='"event": "step"')
    prefect_gateway.hang()
    command.terminate()
    assert ending(command, tmp_path, 75, seconds=50)["status"] == "stopped"
    assert list(tmp_path.glob("store/runs/*/*/checkpoints/*/weights"))


@pytest.mark.full
def test_a_server_that_answers_503_is_one_sentence(prefect_gateway, tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_CLIENT_MAX_RETRIES", "0")
    prefect_gateway.refuse()
    result = podtune("data", write_project(tmp_path), code=1)
    assert "503 Service Unavailable" in result["error"]
    assert result["stderr"].splitlines() == [f"podtune: error: {result['error']}"]


@pytest.mark.full
def test_a_run_finishes_without_a_server_that_begins_to_answer_503(start, prefect_gateway, tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_CLIENT_MAX_RETRIES", "0")
    command = start("train", write_project(tmp_path, train={"steps": 2}), moment="The run's folder")
    prefect_gateway.refuse()
    result = ending(command, tmp_path, 0, seconds=150)
    assert [warning for warning in result["warnings"] if "Prefect server" in warning]
    assert not re.search("Traceback|Unavailable", (tmp_path / "stderr").read_text())


@pytest.mark.timeout(30)
@pytest.mark.parametrize("fault", ["fails", "hangs"])
@pytest.mark.parametrize("call", ["init", "log", "finish"])
def test_training_does_not_depend_on_wandb(tmp_path, monkeypatch, capsys, call, fault):
    wandb, over = Mock(), threading.Event()
    wandb.init.return_value = wandb
    getattr(wandb, call).side_effect = ConnectionError("away") if fault == "fails" else lambda *_, **__: over.wait()
    monkeypatch.setattr("wandb.init", wandb.init)
    monkeypatch.setattr(trackers, "PATIENCE_SECONDS", 0.3)
    log = metrics.Metrics(load_recipe("quickstart", {"wandb": {}}), str(tmp_path), 0, 2)
    for step in (1, 2):
        log.log({"step": step, "loss": 1.0})
    log.close()
    over.set()
    assert len(runs.read_metrics(str(tmp_path))) == 2
    assert capsys.readouterr().out.count('"level": "warning", "message": "W&B may lack steps') == 1


def test_a_server_that_refuses_process_pools_is_explained():
    class FreePlan(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200, True)

        def do_POST(self):
            self.answer(403, {"detail": "Your plan does not support hybrid or push work pools."})

        def answer(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), FreePlan) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        settings = {
            PREFECT_API_URL: f"http://127.0.0.1:{server.server_port}/api",
            PREFECT_CLIENT_CSRF_SUPPORT_ENABLED: False,
            PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED: False,
        }
        with temporary_settings(settings), pytest.raises(BadInput, match=r"Your plan does not.*\n.*free plan"):
            register()
        server.shutdown()
