"""The real commands and flows in the test's own process, which saves starting Prefect and JAX for each."""

import contextlib
import gc
import logging
import os
import signal
import subprocess
import sys
import tempfile
from unittest import mock

import jax
import pytest
from huggingface_hub import constants

from flows import cli
from tasks.dispatch.leases.lease import Lease
from tasks.stage import PROGRESS
from tests.command import command_line, printed
from tests.standins.hub import connect
from tpu_engine.storage import store
from tpu_engine.worker import handlers


class Killed(BaseException):
    pass


def podtune_here(*words, settings=None, code=0, cwd="."):
    """`podtune` of tests/command.py, for tests that are not about its process. Its jobs are still real children."""
    with contextlib.chdir(cwd):
        return printed(command_here(command_line(*words, settings=settings)), code)


def command_here(command):
    """As `subprocess.run` with its output captured, for a `podtune` command line."""
    with as_a_new_process(command) as done:
        try:
            cli.main.__wrapped__()  # Its wrapper may end the process.
        except SystemExit as exit:
            done.returncode = exit.code or 0
    return done


@contextlib.contextmanager
def as_a_new_process(command):
    """Gives a `CompletedProcess` with what the block prints. What a command does to its process is undone."""
    done = subprocess.CompletedProcess(command, returncode=0)
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        stack.enter_context(mock.patch.dict(os.environ))
        stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        patch.setattr(sys, "argv", command)
        patch.setattr(gc, "freeze", lambda: None)
        patch.setattr(logging, "raiseExceptions", logging.raiseExceptions)
        for logger in (logging.getLogger(), PROGRESS):
            patch.setattr(logger, "handlers", list(logger.handlers))
        if "HF_ENDPOINT" in os.environ:
            connect(patch, os.environ["HF_ENDPOINT"])
        patch.setattr(constants, "HF_TOKEN_PATH", os.devnull)
        files = {}
        for descriptor, name in ((1, "stdout"), (2, "stderr")):
            files[name] = stack.enter_context(tempfile.TemporaryFile("a+", buffering=1))
            original = stack.enter_context(open(os.dup(descriptor), "w"))
            stack.callback(os.dup2, original.fileno(), descriptor)
            os.dup2(files[name].fileno(), descriptor)
            patch.setattr(sys, name, stack.enter_context(open(descriptor, "w", buffering=1, closefd=False)))
        yield done
        for name, file in files.items():
            file.seek(0)
            setattr(done, name, file.read())


@pytest.fixture
def quick_flows(prefect_server, hub, monkeypatch):
    """Jobs run in this process too. Gives the Hub stand-in, to which this process now publishes."""

    def run_job(job, on_event):
        return handlers.run(job, jax.devices()[:1])

    def run_leased(lease, job, on_event):
        return run_job(job, on_event)

    monkeypatch.setattr(Lease, "run", run_leased)
    monkeypatch.setattr("tasks.convert.run_here", run_job)
    connect(monkeypatch, hub.url)
    return hub


@contextlib.contextmanager
def killed_after(changes, where=""):
    """Once so many files with `where` in their paths have changed, nothing more is written or removed, as after a kill.

    It yields a list that holds the path at which the block died, if it did.
    """
    died_at = []

    def counted(function, target):
        def change(*arguments):
            nonlocal changes
            changes -= where in arguments[target]
            if changes < 0:
                died_at.append(arguments[target])
                raise Killed
            return function(*arguments)

        return change

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        for name, target in (("write_bytes", 0), ("writing", 0), ("remove", 0), ("copy", 1)):
            patch.setattr(store, name, counted(getattr(store, name), target))
        yield died_at
