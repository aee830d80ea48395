"""This module holds the parts of Prefect that podtune needs, and that Prefect does not offer to its users.

Prefect's engine keeps the exceptions `Abort`, `Pause` and `TerminationSignal` for its own control flow. A flow that
holds a TPU must recognise them, to save its job and free its hosts on the way out. pyproject.toml therefore holds
Prefect to one minor version.
"""

import contextlib
from typing import NoReturn
from uuid import UUID

import psutil
from prefect.exceptions import Abort as Abort
from prefect.exceptions import Pause as Pause
from prefect.exceptions import TerminationSignal as TerminationSignal
from prefect.states import State

SERVER_APP = "prefect.server.api.server:create_app"


def leave_without_state(reason: str) -> NoReturn:
    """End the current flow without reporting a final state, because the server cannot take one.

    Prefect has no public way to do this. Whatever else a flow returns or raises, the engine reports a state, and it
    keeps trying for minutes if the server hangs. The client's timeout cannot be shortened once the flow has begun.
    """
    raise Abort(reason)


def leave_suspended(state: State | None) -> NoReturn:
    """End the current flow and leave its run suspended, as Prefect itself does between two tasks.

    The public `suspend_flow_run` will not do. It refuses to work in a subflow, and it would suspend the run a second
    time if someone had resumed it while the job was saving.
    """
    raise Pause(state=state)


def temporary_servers() -> list[psutil.Process]:
    """Find the servers that Prefect has started for this process. Only their command lines identify them."""
    servers = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if SERVER_APP in child.cmdline():
                servers.append(child)
    return servers


def flow_runs_below(worker: int) -> set[UUID]:
    """Find the flow runs for which a worker's process has children. Only their environments identify them."""
    found = set()
    for child in psutil.Process(worker).children():
        with contextlib.suppress(psutil.Error, KeyError):
            found.add(UUID(child.environ()["PREFECT__FLOW_RUN_ID"]))
    return found
