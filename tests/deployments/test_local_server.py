"""`make server`, as a terminal runs it."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.deployments.conftest import Deployed
from tests.standins.prefect_server import PrefectServer, quick_start_env
from tests.tiny import write_project
from tests.waiting import free_port, is_alive, kill_tree, wait_during, wait_for
from tpu_engine.storage.kept_checkpoints import kept_steps


@pytest.mark.full
@pytest.mark.long
def test_ctrl_c_cancels_a_sweep_names_its_saved_step_and_ends(tmp_path):
    port = free_port()
    recipe = write_project(tmp_path, train={"steps": 10**6, "save_every": 10**6})
    settings = {
        **quick_start_env(),
        "PREFECT_HOME": str(tmp_path / "prefect"),
        "PREFECT_UI_ENABLED": "false",
        "PREFECT_SERVER_DATABASE_TIMEOUT": "60",
        "PREFECT_WORKER_QUERY_SECONDS": "1",
        "PODTUNE_HOME": str(tmp_path),
    }
    log = tmp_path / "log"
    with log.open("w") as file:
        command = ["make", "--assume-old=install", "server", f"PORT={port}"]
        options = {"cwd": Path(__file__).parents[2], "env": os.environ | settings, "start_new_session": True}
        make = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, **options)
    processes = []
    try:
        wait_during(make, lambda: "started!" in log.read_text(), pause=0.5)
        deployed = Deployed(PrefectServer(f"http://127.0.0.1:{port}", tmp_path))
        deployed.start("sweep", recipe=str(recipe), vary={"train.learning_rate": [1e-3, 1e-4]})
        wait_during(make, lambda: f"/{10**6}: loss" in log.read_text(), pause=0.5)
        processes = psutil.Process(make.pid).children(recursive=True)
        os.killpg(make.pid, signal.SIGINT)
        make.wait(200)
        wait_for(lambda: not any(map(is_alive, processes)), 30)
    finally:
        kill_tree(make)
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        print(log.read_text())
    (run_dir,) = tmp_path.glob("store/runs/tiny/*/")
    (step,) = kept_steps(str(run_dir))
    assert f" · cancelled, step {step} saved. Step {step} is saved" in log.read_text()
    assert "Traceback" not in log.read_text()
