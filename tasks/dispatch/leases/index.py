"""Prefect variables say which flow run holds which lease, so that a cancel hook and `reap` can find the leases.

Prefect is imported late, because `podtune pod` needs this package and not Prefect.
"""

import contextlib
from collections.abc import Callable

from pydantic import BaseModel

from tasks.reporting import server
from tpu_engine.storage import store

PREFIX = "podtune-lease-"


class IndexEntry(BaseModel):
    uri: str
    flow_run: str


def add(uri: str) -> Callable[[], None]:
    """Note that this flow run holds a lease, and return a function that undoes that. Outside a flow, do nothing."""
    from prefect.runtime import flow_run
    from prefect.variables import Variable

    if not flow_run.id:
        return lambda: None
    entry = IndexEntry(uri=uri, flow_run=flow_run.id).model_dump()
    server.send(lambda: Variable.set(PREFIX + store.digest(uri), entry, ["podtune"], overwrite=True))
    server.flush()  # The entry must be on the server before there are workers to lose track of.
    return lambda: server.send(lambda: discard(uri))


def discard(uri: str) -> None:
    from prefect.variables import Variable

    with contextlib.suppress(Exception):  # Ctrl-C ends a temporary server too. `reap` clears what stays.
        Variable.unset(PREFIX + store.digest(uri))


def entries() -> list[IndexEntry]:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        found = client.request("POST", "/variables/filter", json={"variables": {"name": {"like_": f"{PREFIX}%"}}})
    return [IndexEntry.model_validate(variable["value"]) for variable in found.json()]
