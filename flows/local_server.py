"""`make server` runs this: a Prefect server, podtune's deployments and a worker, until Ctrl-C.

The server and the worker have sessions of their own, so Ctrl-C does not reach them. They are needed until the runs
have saved.
"""

import contextlib
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from urllib.parse import urlparse
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.settings import get_current_settings
from prefect.states import Cancelling

from flows.endings import what_is_kept
from flows.register import POOL, register
from tasks.prefect_internals import flow_runs_below
from tpu_engine.errors import PodtuneError

PAUSE_SECONDS = 0.5
LEAVING_SECONDS = 10


def serve() -> None:
    """Run the server at `PREFECT_API_URL`, and a worker. At Ctrl-C, cancel the worker's runs and wait for them."""
    url = get_current_settings().api.url
    with contextlib.ExitStack() as running, get_client(sync_client=True) as client:
        if not client.api_healthcheck():
            raise PodtuneError(f"a Prefect server is at {url} already: stop it, or pick another port with PORT=N")
        server = running.enter_context(_prefect("server", "start", "--analytics-off", f"--port={urlparse(url).port}"))
        while client.api_healthcheck():
            if server.poll() is not None:
                raise PodtuneError("the Prefect server did not start")
            time.sleep(PAUSE_SECONDS)
        register()
        worker = running.enter_context(_prefect("worker", "start", "--pool", POOL))
        with contextlib.suppress(KeyboardInterrupt):
            while server.poll() is None and worker.poll() is None:
                time.sleep(PAUSE_SECONDS)
            raise PodtuneError("the Prefect server or its worker has ended")
        _cancel_runs(client, worker.pid)


def _cancel_runs(client: SyncPrefectClient, worker: int) -> None:
    """Cancel the worker's runs as the UI's button does, and wait until each has saved and freed its hosts."""
    cancelled: set[UUID] = set()
    unfinished: set[UUID] = set()
    while (busy := flow_runs_below(worker)) or unfinished:
        for flow_run in map(client.read_flow_run, busy | unfinished):
            if flow_run.state and flow_run.state.is_final():
                if flow_run.id in unfinished:
                    _say(f"{flow_run.name}. {what_is_kept(flow_run)}")
                unfinished.discard(flow_run.id)
            elif flow_run.id not in cancelled:
                client.set_flow_run_state(flow_run.id, Cancelling())
                cancelled.add(flow_run.id)
                unfinished.add(flow_run.id)
                _say(f"Waiting for {flow_run.name} to save. A second Ctrl-C ends the wait.")
        time.sleep(PAUSE_SECONDS)


def _say(sentence: str) -> None:
    with contextlib.suppress(OSError):  # The terminal may have been closed, and the runs must save all the same.
        print(sentence, file=sys.stderr)


@contextlib.contextmanager
def _prefect(*words: str) -> Iterator[subprocess.Popen[bytes]]:
    """Run one of Prefect's commands for the block."""
    command = [sys.executable, "-P", "-m", "prefect", *words]
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    try:
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            process.wait(LEAVING_SECONDS)
        process.kill()


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        serve()
    except KeyboardInterrupt:
        sys.exit(130)
    except PodtuneError as error:
        sys.exit(f"podtune: error: {error}")


if __name__ == "__main__":
    main()
