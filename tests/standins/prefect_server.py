"""A real Prefect server with a database of its own."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.waiting import free_port, is_listening, kill_tree, wait_for


@dataclass
class PrefectServer:
    url: str
    home: Path

    @property
    def api_url(self):
        return f"{self.url}/api"


@pytest.fixture(scope="session")
def prefect_server(tmp_path_factory):
    """From here on, flows in this process and in its children report to it."""
    from prefect.context import SettingsContext, get_settings_context
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker
    from prefect.settings import Settings

    port = free_port()
    server = PrefectServer(f"http://127.0.0.1:{port}", tmp_path_factory.mktemp("prefect"))
    with pytest.MonkeyPatch.context() as patch, (server.home / "server.log").open("w") as log:
        patch.setenv("PREFECT_HOME", str(server.home))
        patch.setenv("PREFECT_API_URL", server.api_url)
        process = subprocess.Popen(
            [sys.executable, "-m", "prefect", "server", "start", "--port", str(port), "--analytics-off"],
            env={
                **os.environ,
                "PREFECT_UI_STATIC_DIRECTORY": str(server.home / "ui"),
                "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
                "PREFECT_SERVER_DATABASE_TIMEOUT": "60",
                "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "10",
            },
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
        try:
            wait_for(lambda: is_listening(port) or process.poll() is not None, 300)
            assert process.poll() is None, (server.home / "server.log").read_text()
            with SettingsContext(profile=get_settings_context().profile, settings=Settings()):
                yield server
                APILogWorker.drain_all()  # Left to the exit, they would find the server gone.
                EventsWorker.drain_all()
        finally:
            kill_tree(process)
