"""Waiting on conditions, never on the clock, so that a busy machine makes a test slow and not wrong."""

import contextlib
import socket
import time
from concurrent.futures import Future

import psutil


def wait_for(condition, seconds=240, pause=0.05):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(pause)
    return value


def wait_during(work, condition, **patience):
    """As `wait_for`, but it fails at once if `work`, a process or a thread's future, ends first."""

    def check():
        has_ended = work.done() if isinstance(work, Future) else work.poll() is not None
        value = condition()
        assert value or not has_ended, f"it ended first: {work.result() if isinstance(work, Future) else work}"
        return value

    return wait_for(check, **patience)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port, address="127.0.0.1"):
    with socket.socket() as client:
        return client.connect_ex((address, port)) == 0


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_tree(process):
    """End a `Popen` and all below it."""
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()
