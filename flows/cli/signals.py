"""This module decides how a command that runs a flow ends when it is signalled or killed."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator

from tasks.reporting import server
from tpu_engine.errors import Stopped


@contextlib.contextmanager
def stoppable() -> Iterator[None]:
    """Ctrl-C and SIGTERM end in `Stopped`. By then the flow has let its job save, and has freed its workers."""
    from tasks.prefect_internals import TerminationSignal

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Prefect passes the signal on once it has cleaned up.
    try:
        with _temporary_server_guard():
            yield
    except (KeyboardInterrupt, TerminationSignal):
        raise Stopped("stopped; the same command carries on") from None


@contextlib.contextmanager
def exiting_promptly() -> Iterator[None]:
    """Skip Python's exit handlers if the Prefect server has gone. In them, Prefect tries for minutes to reach it."""
    try:
        yield
    except BaseException as error:
        if server.is_silent():
            _exit_now(error)
        raise
    if server.is_silent():
        _exit_now(SystemExit(0))


def _exit_now(error: BaseException) -> None:
    """End the process as `error` would, and a temporary server with it."""
    import psutil

    from tasks.prefect_internals import temporary_servers

    code = error.code or 0 if isinstance(error, SystemExit) else "".join(traceback.format_exception(error))
    if not isinstance(code, int):
        print(code, file=sys.stderr)
    for process in temporary_servers():
        with contextlib.suppress(psutil.Error):
            process.kill()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code if isinstance(code, int) else 1)


@contextlib.contextmanager
def _temporary_server_guard() -> Iterator[None]:
    """Prefect's temporary server would outlive `kill -9`. A shell waits on a pipe from us, and ends it in that case."""
    from prefect.settings import get_current_settings

    from tasks.prefect_internals import temporary_servers

    def guard() -> None:
        while not done.wait(0.1):
            if servers := temporary_servers():
                command = ["sh", "-c", 'read -r line || kill "$0"', str(servers[0].pid)]
                with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as shell:
                    done.wait()
                    shell.communicate(b"\n")
                return

    done = threading.Event()
    thread = threading.Thread(target=guard, daemon=True)
    if not get_current_settings().api.url:
        thread.start()
    try:
        yield
    finally:
        done.set()
        if thread.is_alive():
            thread.join()
