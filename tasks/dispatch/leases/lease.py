"""A lease is a run's hold on its workers.

`locks.exclusive` keeps out other flows. For remote hosts, a record in the store, renewed while the flow lives, tells
whoever comes after a dead flow (a retry, the cancel hook, `reap`) what is to be freed.
"""

import contextlib
import contextvars
import json
import time
from collections.abc import Callable
from typing import IO

from tasks.dispatch.findings import act_on
from tasks.dispatch.launch import children
from tasks.dispatch.launch.gang import WAITING_FOR_SAVE, show_if_possible
from tasks.dispatch.launch.restarts import TimeLimit
from tasks.dispatch.leases import index, locks, usage
from tasks.dispatch.targets import target_for
from tasks.reporting.cost import Cost
from tpu_engine.errors import PodtuneError
from tpu_engine.protocol.events import LogEvent, OnEvent, StageResult
from tpu_engine.protocol.job import Job
from tpu_engine.protocol.stages.plan import DevicesJob
from tpu_engine.protocol.stages.train import TrainJob
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.compute import STORED, Compute
from tpu_engine.storage import conditional, store

FORMAT = 1
LAPSE_SECONDS = 300  # A lease outlasts `orphan_timeout` by this much, for a flow that comes back late.


class LeaseRecord(locks.Claim):
    """This file in the store's `leases` folder says which workers a run has."""

    format: int = FORMAT
    run_dir: str
    compute: Compute

    @property
    def is_elsewhere(self) -> bool:
        """Tell whether a flow on another machine renews the lease, having taken over while this one was silent."""
        return self.is_live_elsewhere(self.run_dir)

    @property
    def has_lapsed(self) -> bool:
        """Tell whether the hosts' watchdog has had the time to fire. A long save may still be going on."""
        return time.time() - self.renewed > self.compute.orphan_timeout + LAPSE_SECONDS


class DamagedLease(PodtuneError):
    """A lease record cannot be read, so nobody knows what it holds."""


def check_target(recipe: Recipe) -> Compute:
    """Check the target and return `compute` with the target's settings filled in.

    This uses no network, so it can come before any work.
    """
    target = target_for(recipe.compute)
    target.check_store(recipe.store)
    return target.compute


class Lease:
    """A lease holds the workers of one run, from its first job until `release`."""

    def __init__(self, recipe: Recipe, run_dir: str) -> None:
        self.compute = check_target(recipe)
        self.store_root = recipe.store
        self.run_dir = run_dir or store.join(recipe.store, "leases", store.digest(recipe.model_dump(mode="json")))
        self.uri = record_uri(recipe.store, self.run_dir)
        self.target = target_for(self.compute, self.uri)
        self.target.meter.charge([run_dir] if run_dir else [])
        self.held = contextlib.ExitStack()
        self.lock: IO[str] | None = None
        self.inherited_locks: list[IO[str]] = []  # A local job holds these locks too.
        self.context = contextvars.copy_context()  # This is the owning flow's context, and never a subflow's.
        self.renewal: locks.Renewal | None = None
        self.remove_from_index: Callable[[], None] = lambda: None
        self.was_asked = False
        self.is_inherited = False  # If true, the lease came from a dead flow, whose job may be running.
        self.on_event: OnEvent = lambda event: None

    def run(self, job: Job, on_event: OnEvent) -> StageResult:
        self.on_event = on_event
        if not isinstance(job, TrainJob):
            self.target.time_limit = TimeLimit()
        self.target.time_limit.check()
        self.was_asked = True
        self.target.expected_jobs.append(job)
        if self.target.is_remote or not isinstance(job, DevicesJob):
            self._take(on_event)
        held = [self.lock, *self.inherited_locks] if self.lock else []
        try:
            return self.target.launch(children.with_compute(job, self.compute), held, on_event)
        except PodtuneError:
            self.target.meter.save()  # A run that has stopped writes its result before it lets go of the hosts.
            raise

    def cost(self) -> Cost:
        return self.target.meter.cost()

    @property
    def has_failed_to_launch(self) -> bool:
        """Tell whether hosts were asked for, and no job has ever started on them."""
        return self.was_asked and self.target.is_remote and not self.target.has_launched

    def release(self) -> None:
        """Free the workers. If this flow found nothing to do, free what a dead flow of the run left."""
        with self.held:
            self.held.callback(self.target.meter.stop)
            if self.renewal:
                self.held.callback(self._free)  # This runs after the dismissal, even one that fails.
                self.held.callback(self.renewal.stop)
            self.target.dismiss()
        if not self.renewal:
            free_if_abandoned(self.uri, if_damaged=self.record())

    def record(self) -> LeaseRecord:
        holder = locks.holder_name(self.run_dir)
        return LeaseRecord(run_dir=self.run_dir, holder=holder, renewed=time.time(), compute=self.compute)

    def _take(self, on_event: OnEvent) -> None:
        if not self.lock:
            self.lock = self.held.enter_context(locks.exclusive(self.run_dir, on_event, children.stop_local_jobs))
            end_loan(self.uri, on_event)
        while not self.renewal:
            before, generation = self._read()
            if not before:  # A refusal must not cost a dead flow's job, which may be running well.
                act_on(self.target.examine(self.store_root), on_event)
            else:
                usage.close_abandoned(self.run_dir)
            if before and not before.compute.has_same_hosts(self.compute):
                on_event(LogEvent(message="Freeing the workers that an earlier flow of this run left"))
                target_for(before.compute, self.uri).release(before.compute.max_silence)
                _forget(self.uri, generation)
            elif not self.target.is_remote:
                return  # A local job ends with its flow, so the lock says it all.
            elif self._write(generation):
                self.renewal = locks.Renewal(self._renew, self._warn_unrenewed, self._renewal_seconds())
                self.is_inherited = before is not None
                self.remove_from_index = self.context.run(index.add, self.uri)

    def _read(self) -> tuple[LeaseRecord | None, int]:
        return _read(self.uri, if_damaged=self.record())

    def _write(self, generation: int) -> bool:
        try:
            conditional.write(self.uri, self.record().model_dump_json(indent=2).encode(), generation)
        except conditional.Conflict:
            return False
        return True

    def _renew(self) -> bool:
        try:
            record, generation = self._read()
            if not (record and record.is_elsewhere):
                self._write(generation)
        finally:
            self.target.renew(self.on_event)
        return True

    def _renewal_seconds(self) -> float:
        """Return the time between renewals: several fit in `orphan_timeout`, and Cloud Storage allows one a second."""
        return max(min(locks.RENEW_SECONDS, self.compute.orphan_timeout / 4), 1)

    def _warn_unrenewed(self, error: Exception) -> None:
        message = f"The run's lease was not renewed ({error}). Check this machine's network and its login to Google."
        if self.target.is_replaceable:
            message += f" After {self.compute.orphan_timeout:.0f} s of that, the slice counts as abandoned."
        self.on_event(LogEvent(level="warning", message=message))

    def _free(self) -> None:
        try:
            record, generation = self._read()
        except Exception:  # A store that is away must not keep a slice alive.
            self.target.release(patience=0)
            raise
        if record and record.is_elsewhere:
            return
        if self.is_inherited and not self.target.has_launched:
            show_if_possible(self.on_event, LogEvent(message=WAITING_FOR_SAVE))
            self.target.release(self.compute.max_silence)
        else:
            self.target.release(patience=0)
        _forget(self.uri, generation)
        self.remove_from_index()


def record_uri(store_root: str, run_dir: str) -> str:
    return store.join(store_root, "leases", f"{store.digest(run_dir)}.json")


def loan_uri(lease_uri: str) -> str:
    """Name the file beside a run's own lease that points to the lease whose workers it has borrowed."""
    return lease_uri.removesuffix(".json") + ".loan"


def end_loan(lease_uri: str, on_event: OnEvent, unless_from: str = "") -> None:
    """Free the workers of a dead sweep, whose job may still be training this run. The caller has the run's lock."""
    loan = loan_uri(lease_uri)
    if store.exists(loan) and (lender := store.read_bytes(loan).decode()) != unless_from:
        on_event(LogEvent(message="Freeing the workers that an earlier flow left with this run"))
        free_if_abandoned(lender)
        store.remove(loan)


def read(uri: str) -> LeaseRecord | None:
    record, _ = _read(uri)
    return record


def is_held(store_root: str, run_dir: str) -> bool:
    """Tell whether a remote job may still be working on this run.

    Call it inside `locks.exclusive(run_dir, ...)`, which finds the live flows and keeps the answer true.
    """
    folder = store.join(store_root, "leases")
    # All are read, because a record is named after the path that its flow used, which may have been through a link.
    for uri in (store.join(folder, name) for name in store.files(folder) if name.endswith(".json")):
        try:
            record = read(uri)
        except DamagedLease:
            if uri == record_uri(store_root, run_dir):
                return True
            continue
        if not record or locks.canonical(record.run_dir) != locks.canonical(run_dir):
            continue
        if target_for(record.compute).is_remote and not record.has_lapsed:
            return True
    return False


def free_if_abandoned(uri: str, if_damaged: LeaseRecord | None = None) -> bool:
    """Free a lease unless a live flow has it, and say whether it is free now. A job that is still running saves."""
    record, _ = _read(uri, if_damaged)
    if record is None:
        return True
    with contextlib.suppress(BlockingIOError), locks.exclusive(record.run_dir, None):
        record, generation = _read(uri, if_damaged)  # A flow may have come and gone before the lock was ours.
        if record is None:
            return True
        target_for(record.compute, uri).release(record.compute.max_silence)
        usage.close_abandoned(record.run_dir)
        return _forget(uri, generation)
    return False


def _read(uri: str, if_damaged: LeaseRecord | None = None) -> tuple[LeaseRecord | None, int]:
    """Read a lease's record and its generation. `if_damaged` stands in for a record that cannot be read."""
    found = conditional.read(uri)
    if found.content is None:
        return None, found.generation
    try:
        fields = json.loads(found.content)
        store.check_format(uri, fields, FORMAT)
        return LeaseRecord.model_validate(fields, context=STORED), found.generation
    except (ValueError, KeyError, TypeError):
        if if_damaged:
            return if_damaged, found.generation
        raise DamagedLease(
            f"the lease {uri} is damaged. Running its recipe again mends it; or free its workers (`podtune pod status` "
            "lists them) and delete the file"
        ) from None


def _forget(uri: str, generation: int) -> bool:
    """Delete the record, unless another flow has written it since."""
    try:
        conditional.remove(uri, generation)
    except conditional.Conflict:
        return False
    return True


class Loan:
    """A loan gives a run its turn on the workers of a sweep's lease.

    It keeps other flows from the run, as a lease of its own would.
    """

    def __init__(self, lender: Lease, recipe: Recipe, run_dir: str) -> None:
        self.lender = lender
        self.compute = lender.compute.model_copy(update={"mesh": recipe.compute.mesh})
        self.run_dir = run_dir
        self.own_lease = record_uri(recipe.store, run_dir)
        self.held = contextlib.ExitStack()
        self.is_taken = False

    def run(self, job: Job, on_event: OnEvent) -> StageResult:
        if not self.is_taken:
            self._take(on_event)
        return self.lender.run(job, on_event)

    def cost(self) -> Cost:
        return usage.stored_cost(self.run_dir, self.compute.price)

    def release(self) -> None:
        with self.held:
            if self.is_taken:  # The processes hold this run's lock, and the next run may want another mesh.
                self.lender.target.dismiss()

    def _take(self, on_event: OnEvent) -> None:
        free_if_abandoned(self.own_lease)
        lock = self.held.enter_context(locks.exclusive(self.run_dir, on_event, children.stop_local_jobs))
        end_loan(self.own_lease, on_event, unless_from=self.lender.uri)
        self.lender.inherited_locks.append(lock)
        self.held.callback(self.lender.inherited_locks.clear)
        if self.lender.target.is_remote:
            store.write_bytes(loan_uri(self.own_lease), self.lender.uri.encode())
            self.held.callback(store.remove, loan_uri(self.own_lease))
        meter = self.lender.target.meter
        self.held.callback(meter.charge, meter.folders)
        meter.charge(list(dict.fromkeys([*meter.folders, self.run_dir])))
        self.lender.compute = self.compute
        self.lender.target.time_limit = TimeLimit()
        self.is_taken = True
