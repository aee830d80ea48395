import os
import subprocess
import sys

import httpx
import psutil
import pytest

from tests.command import podtune
from tests.standins.prefect_server import quick_start_env
from tests.waiting import is_alive, kill_tree, wait_for

FINAL = ("COMPLETED", "FAILED", "CANCELLED", "CRASHED")


class Deployed:
    """podtune's deployments on the test's server, through Prefect's REST API."""

    def __init__(self, server):
        self.server = server
        self.client = httpx.Client(timeout=120, limits=httpx.Limits(max_keepalive_connections=0))

    def api(self, method, path, body=None):
        def ask():
            answer = self.client.request(method, self.server.api_url + path, json=body)
            return answer.status_code != 503 and answer  # SQLite is busy; Prefect's own client asks again too.

        answer = wait_for(ask, pause=0.5).raise_for_status()
        return answer.json() if answer.content else None

    def id(self, flow="finetune"):
        return self.api("GET", f"/deployments/name/{flow}/default")["id"]

    def start(self, flow="finetune", **parameters):
        return self.api("POST", f"/deployments/{self.id(flow)}/create_flow_run", {"parameters": parameters})["id"]

    def state(self, run):
        return self.api("GET", f"/flow_runs/{run}")["state_type"]

    def logs(self, run):
        lines, query = [], {"logs": {"flow_run_id": {"any_": [run]}}}
        while page := self.api("POST", "/logs/filter", {**query, "offset": len(lines)}):
            lines += [line["message"] for line in page]
        return "\n".join(lines)

    def expect(self, run, state):
        wait_for(lambda: self.state(run) in FINAL, 500, pause=0.5)
        assert self.state(run) == state, self.logs(run)

    def runs_of(self, recipe):
        runs = self.api("POST", "/flow_runs/filter", {"sort": "EXPECTED_START_TIME_DESC"})
        return [run for run in runs if run["parameters"].get("recipe") == str(recipe)]


@pytest.fixture(scope="session")
def deployed(prefect_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deploy")
    (folder / "tasks.py").write_text("raise SystemExit('the working folder must not shadow podtune')")
    podtune("deploy", cwd=folder)
    deployments = Deployed(prefect_server)
    deployments.api("POST", f"/deployments/{deployments.id('reap')}/pause_deployment")  # Tests say when it runs.
    return deployments


class Worker:
    def __init__(self, folder):
        self.log, self.home = folder / "worker.log", folder / "worker-home"
        settings = {"PODTUNE_HOME": str(self.home), "PREFECT_WORKER_QUERY_SECONDS": "1"}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "prefect", "worker", "start", "--pool", "podtune"],
                env={**os.environ, **quick_start_env(), **settings},
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def children(self):
        return list(filter(is_alive, psutil.Process(self.process.pid).children(recursive=True)))


@pytest.fixture
def start_worker(deployed, tmp_path):
    """Called once the test has set the environment that runs are to inherit."""
    workers = []

    def start():
        workers.append(Worker(tmp_path))
        return workers[-1]

    yield start
    for worker in workers:
        kill_tree(worker.process)
