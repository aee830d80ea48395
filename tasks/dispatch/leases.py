"""A run's hold on its workers.

A lock keeps out other flows on this machine. A record in the store, renewed while the flow lives, keeps out flows on
other machines, and tells whoever comes after a dead flow (a retry, the cancel hook, `reap`) what is to be freed.
"""

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from typing import IO, Any

from tasks.dispatch import local, registry, targets
from tasks.dispatch.bootstrap import set_up
from tasks.dispatch.gang import Event, OnEvent, log
from tasks.dispatch.locks import lock_folder, lock_path
from tasks.dispatch.remote import RemoteWorkers, stop_jobs
from tasks.dispatch.ssh import Host, on_all
from tpu_engine import store
from tpu_engine.errors import BadInput, HostFailure
from tpu_engine.job import Job
from tpu_engine.process import SAVE_SECONDS
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.compute import Compute

FORMAT = 1
RENEW_SECONDS = 20
LIVE_SECONDS = 120  # A record older than this has no flow behind it.
Record = dict[str, Any]


def check_target(recipe: Recipe) -> Compute:
    """The recipe's `compute`, made whole. It asks nothing of the network, so it can come before any work."""
    if recipe.compute.target == "tpu" and store.is_local(recipe.store):
        raise BadInput(f"store: a slice cannot read {recipe.store}; with compute.target: tpu, give a gs:// location")
    return targets.resolved(recipe.compute)


class Lease:
    def __init__(self, recipe: Recipe, run_dir: str) -> None:
        self.compute = check_target(recipe)
        self.run_dir = run_dir = run_dir or store.join(
            recipe.store, "leases", store.digest(recipe.model_dump(mode="json"))
        )
        self.uri = store.join(recipe.store, "leases", f"{store.digest(run_dir)}.json")
        self.remote = None if self.compute.target == "local" else RemoteWorkers(self.compute, self.uri)
        self.lock: IO[str] | None = None
        self.renewal: threading.Thread | None = None
        self.ended = threading.Event()
        self.unlist: Callable[[], None] = lambda: None

    def run(self, job: Job, on_event: OnEvent) -> Event:
        if self.remote or job.stage != "devices":
            self._take(on_event)
        if self.remote:
            return self.remote.run(local.with_compute(job, self.compute), on_event)
        return local.run(job, [self.lock] if self.lock else [], on_event)

    def _take(self, on_event: OnEvent) -> None:
        self.lock = self.lock or lock_folder(self.run_dir, on_event)
        if self.renewal:
            return
        if _is_elsewhere(before := read(self.uri)):
            on_event(log(f"Waiting for the flow on {before and before['holder'].partition(':')[0]} that has this run"))
            while _is_elsewhere(before := read(self.uri)):
                time.sleep(3)
        if before and _place(Compute.model_validate(before["compute"])) != _place(self.compute):
            on_event(log("Freeing the workers that an earlier flow of this run left"))
            free(self.uri, before, SAVE_SECONDS)
        if self.remote or not store.is_local(self.run_dir):
            store.write_json(self.uri, self._record())
            if self.remote:
                self.unlist = registry.add(self.uri)
            self.renewal = threading.Thread(target=self._keep_renewing, daemon=True)
            self.renewal.start()

    def _record(self) -> Record:
        held = {"run_dir": self.run_dir, "holder": _holder(self.run_dir), "renewed": time.time()}
        return {"format": FORMAT, **held, "compute": self.compute.model_dump(mode="json")}

    def _keep_renewing(self) -> None:
        while not self.ended.wait(RENEW_SECONDS):
            with contextlib.suppress(Exception):  # The store may be away for a while.
                if not _is_elsewhere(read(self.uri)):
                    store.write_json(self.uri, self._record())

    def release(self) -> None:
        """Also frees what a dead flow of this run left, when this one found nothing to do."""
        self.ended.set()
        try:
            if self.renewal:
                self.renewal.join(timeout=5)
                record = self._record()
                with contextlib.suppress(Exception):  # A store that is away must not keep a slice alive.
                    record = read(self.uri) or record
                if not _is_elsewhere(record):
                    free(self.uri, record, 0)
                    self.unlist()
        finally:
            if self.lock:
                self.lock.close()
        if not self.renewal:
            free_if_abandoned(self.uri)


def read(uri: str) -> Record | None:
    try:
        record = store.read_json(uri)
    except FileNotFoundError:
        return None
    store.check_format(uri, record, FORMAT)
    return record


def free(uri: str, record: Record, patience: float) -> None:
    """Stop the run's jobs, delete its slice if it has one, and forget the lease."""
    compute = Compute.model_validate(record["compute"])
    if compute.target == "ssh" or (compute.target == "tpu" and patience):

        def stop(host: Host) -> None:
            with contextlib.suppress(HostFailure, BadInput):  # Out of reach, its watchdog will stop the job.
                stop_jobs([set_up(host, compute, install=False)], uri, patience)

        on_all(targets.find(compute, uri), stop)
    if compute.target == "tpu":
        targets.delete(compute, uri)
    store.remove(uri)


def free_if_abandoned(uri: str) -> bool:
    """Free a lease unless a live flow has it, and say whether it is free now."""
    if not (record := read(uri)):
        return True
    with contextlib.suppress(BlockingIOError), lock_folder(record["run_dir"], None):
        if not _is_elsewhere(record):
            free(uri, record, 0)
            return True
    return False


def has_lapsed(record: Record) -> bool:
    """Whether the hosts' watchdog has had the time to fire, and the job the time to save."""
    return time.time() - record["renewed"] > record["compute"]["orphan_timeout"] + SAVE_SECONDS


def _holder(run_dir: str) -> str:
    """The same for all flows that would take the same lock."""
    return f"{socket.gethostname()}:{lock_path(run_dir)}"


def _is_elsewhere(record: Record | None) -> bool:
    if record is None:
        return False
    return record["holder"] != _holder(record["run_dir"]) and time.time() - record["renewed"] < LIVE_SECONDS


def _place(compute: Compute) -> object:
    return compute.target, compute.hosts, compute.tpu and compute.tpu.model_dump(exclude={"wait"})
