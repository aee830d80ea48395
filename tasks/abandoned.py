"""These tasks free the leases and slices that no live run holds.

A store that cannot be read is an error, never a dead run.
"""

import contextlib

from prefect import get_run_logger

from tasks.dispatch.leases import index, lease
from tasks.dispatch.leases.locks import exclusive
from tasks.dispatch.targets import target_for
from tasks.reporting.warnings import warn
from tasks.stage import stage


@stage(retry_delays=(5,))
def reap_lease(uri: str) -> list[str]:
    record = lease.read(uri)
    if record and not (record.has_lapsed and lease.free_if_abandoned(uri)):
        return []
    index.discard(uri)
    if record:
        warn(f"Freed the workers of {record.run_dir}, which no flow was following.", get_run_logger())
    return [record.run_dir] if record else []


@stage(retry_delays=(5,))
def leased_slices(project: str) -> dict[str, str]:
    """Map each slice that was created for a run to its lease."""
    from tasks.dispatch.targets.cloud_tpu import api

    ours = [resource for resource in api.all_slices(project) if api.purpose(resource) == "run"]
    return {resource.name: uri for resource in ours if (uri := api.lease_of(resource))}


@stage(retry_delays=(5,))
def reap_slice(path: str, uri: str) -> list[str]:
    from tasks.dispatch.targets.cloud_tpu import api

    record = lease.read(uri)
    if record and not record.has_lapsed:
        return []
    # The lock keeps a flow that is just starting from adopting a slice that is being deleted.
    with contextlib.suppress(BlockingIOError), exclusive(record.run_dir, None) if record else contextlib.nullcontext():
        warn(f"Deleting {path}, which no live run holds.", get_run_logger())
        if record:
            target_for(record.compute, uri).stop_job(record.compute.max_silence)  # It may still be saving.
        return [path] if api.delete(path) else []
    return []
