"""How a command that runs a flow ends when it is signalled or killed."""

import contextlib
import signal
import subprocess
import threading
from collections.abc import Iterator

from tpu_engine.errors import Stopped


@contextlib.contextmanager
def stoppable() -> Iterator[None]:
    """Ctrl-C and SIGTERM end in `Stopped`. By then the flow has let its job save, and has freed its workers."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Prefect passes the signal on once it has cleaned up.
    try:
        with _temporary_server_guard():
            yield
    except KeyboardInterrupt:
        raise Stopped("stopped; the same command carries on") from None


@contextlib.contextmanager
def _temporary_server_guard() -> Iterator[None]:
    """Prefect's temporary server would outlive `kill -9`. A shell waits on a pipe from us, and ends it in that case."""
    import psutil
    from prefect.settings import get_current_settings

    def guard() -> None:
        while not done.wait(0.1):
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process().children():
                    if "prefect.server.api.server:create_app" in child.cmdline():
                        command = ["sh", "-c", 'read -r line || kill "$0"', str(child.pid)]
                        with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as shell:
                            done.wait()
                            shell.communicate(b"\n")
                        return

    done, thread = threading.Event(), threading.Thread(target=guard, daemon=True)
    if not get_current_settings().api.url:
        thread.start()
    try:
        yield
    finally:
        done.set()
        if thread.is_alive():
            thread.join()
