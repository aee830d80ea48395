"""The `reap` flow frees what dead flows left. It is deployed on a schedule."""

from typing import TypedDict

from prefect import flow

from tasks.abandoned import leased_slices, reap_lease, reap_slice
from tasks.dispatch.leases import index
from tasks.reporting import warnings


class Reaped(TypedDict):
    status: str
    freed: list[str]
    warnings: list[str]


@flow
def reap(project: str | None = None) -> Reaped:
    """Delete the slices that podtune created for runs that are no longer alive.

    Args:
        project: Also search every zone of this Google Cloud project, for runs that this server never saw.
    """
    with warnings.collecting() as found:
        outcomes = [reap_lease(entry.uri, return_state=True) for entry in index.entries()]
        if project:
            outcomes += [reap_slice(path, uri, return_state=True) for path, uri in leased_slices(project).items()]
    # All are tried before the first failure is raised.
    freed = [name for outcome in outcomes for name in outcome.result()]
    return {"status": "completed", "freed": freed, "warnings": found}
