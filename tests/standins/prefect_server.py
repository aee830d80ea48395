"""A real Prefect server with a database of its own."""

import contextlib
import os
import select
import socket
import socketserver
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlparse

import pytest

from tests.waiting import free_port, is_listening, kill_tree, wait_for

UNAVAILABLE = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


def quick_start_env():
    """For a process of Prefect's own, and those that it starts."""
    folder = Path(__file__).with_name("fewer_collections")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(folder)]))}


@dataclass
class PrefectServer:
    url: str
    home: Path

    @property
    def api_url(self):
        return f"{self.url}/api"


@contextlib.contextmanager
def running_server(home):
    port = free_port()
    server = PrefectServer(f"http://127.0.0.1:{port}", home)
    settings = {
        **quick_start_env(),
        "PREFECT_HOME": str(home),
        "PREFECT_API_URL": server.api_url,
        "PREFECT_UI_STATIC_DIRECTORY": str(home / "ui"),
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_DATABASE_TIMEOUT": "60",
        "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "10",
    }
    with (home / "server.log").open("w") as log:
        command = [sys.executable, "-m", "prefect", "server", "start", "--port", str(port), "--analytics-off"]
        process = subprocess.Popen(command, env=os.environ | settings, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        wait_for(lambda: is_listening(port) or process.poll() is not None, 300)
        assert process.poll() is None, (home / "server.log").read_text()
        yield server
    finally:
        kill_tree(process)


@pytest.fixture(scope="session")
def prefect_server(tmp_path_factory):
    """From here on, flows in this process and in its children report to it."""
    from prefect.context import SettingsContext, get_settings_context
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker
    from prefect.settings import Settings

    with running_server(tmp_path_factory.mktemp("prefect")) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREFECT_HOME", str(server.home))
        patch.setenv("PREFECT_API_URL", server.api_url)
        with SettingsContext(profile=get_settings_context().profile, settings=Settings()):
            yield server
            APILogWorker.drain_all()  # Left to the exit, they would find the server gone.
            EventsWorker.drain_all()


class Gateway(socketserver.ThreadingTCPServer):
    """Passes connections on to the server, until a test makes it look killed, hung or overloaded."""

    daemon_threads = True

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.upstream = ("127.0.0.1", urlparse(server.url).port)
        self.api_url = f"http://127.0.0.1:{self.server_address[1]}/api"
        self.is_hung = False
        self.is_refusing = False
        self.killed = threading.Event()

    def hang(self):
        self.is_hung = True

    def refuse(self):
        self.is_refusing = True

    def kill(self):
        self.killed.set()
        self.shutdown()
        self.server_close()

    def finish_request(self, client, address):
        with contextlib.suppress(OSError), socket.create_connection(self.upstream) as server:
            peers = {client: server, server: client}
            while not self.killed.is_set():
                for source in select.select(list(peers), [], [], 0.1)[0]:
                    data = source.recv(2**16)
                    if not data:
                        return
                    if self.is_hung:
                        self.killed.wait()
                        return
                    if self.is_refusing and source is server:  # The request has been read whole by now.
                        client.sendall(UNAVAILABLE)
                        return
                    peers[source].sendall(data)


@pytest.fixture
def prefect_gateway(prefect_server, monkeypatch):
    """Child processes reach the server through it."""
    gateway = Gateway(prefect_server)
    threading.Thread(target=gateway.serve_forever, args=(0.05,), daemon=True).start()
    monkeypatch.setenv("PREFECT_API_URL", gateway.api_url)
    yield gateway
    gateway.kill()
