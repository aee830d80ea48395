"""The real flows, with their jobs in the test's own process, which saves starting JAX for each."""

import contextlib

import jax
import pytest
from huggingface_hub import constants

from tasks.dispatch.leases import Lease
from tpu_engine.storage import store
from tpu_engine.worker import handlers


class Killed(BaseException):
    pass


@pytest.fixture
def quick_flows(prefect_server, hub, monkeypatch):
    """Gives the Hub stand-in, to which this process now publishes."""

    def run_job(job, on_event):
        return handlers.run(job, jax.devices()[:1])

    def run_leased(lease, job, on_event):
        return run_job(job, on_event)

    monkeypatch.setattr(Lease, "run", run_leased)
    monkeypatch.setattr("tasks.convert.run_here", run_job)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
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
