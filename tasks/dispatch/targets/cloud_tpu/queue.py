"""A run queues for a Cloud TPU slice in its zones, and takes it from the first that has one."""

import math
import time
from dataclasses import dataclass

from google.api_core import exceptions
from google.cloud import tpu_v2

from tasks.dispatch.targets.cloud_tpu import api, provisioning
from tasks.dispatch.targets.cloud_tpu.api import NoCapacity, QuotaInUse, State
from tasks.dispatch.targets.cloud_tpu.provisioning import Node
from tpu_engine.errors import BadInput, PodtuneError
from tpu_engine.protocol.events import LogEvent, OnEvent
from tpu_engine.recipe.compute import Compute

PROVISION_SECONDS = 4 * 3600  # It can take two hours, during which the request cannot be deleted.
NODE_SECONDS = 1800  # A granted node gets this long to be ready, and a suspension this long to end.
LONGEST_BACKOFF = 600
GRANTED = (State.PROVISIONING, State.ACTIVE)
DEAD = (State.FAILED, State.SUSPENDING, State.SUSPENDED, State.DELETING)


@dataclass
class _Zone:
    name: str
    path: str  # This is the path of our request there.
    state: State | None = None  # This is that request's state, if it stands.
    is_new: bool = False  # If true, this search made the request.
    asked_at: float = -math.inf
    ask_again_at: float = -math.inf  # It is infinity after a refusal that waiting will not mend.
    failures: int = 0
    problem: PodtuneError | None = None


class SliceQueue:
    """A queue is one search for a slice. Zones take turns, each with a share of `tpu.wait`.

    A run that `is_resuming` leaves each request standing when its turn is over, and waits for quota that is in use.
    """

    def __init__(
        self, compute: Compute, name: str, lease_uri: str | None, on_event: OnEvent, is_resuming: bool = False
    ) -> None:
        assert compute.tpu
        self.compute = compute
        self.tpu = compute.tpu
        self.name = name
        self.lease_uri = lease_uri
        self.on_event = on_event
        self.is_resuming = is_resuming
        self.zones = [_Zone(zone, path) for zone, path in provisioning.paths(self.tpu, name).items()]
        self.turn_seconds = self.tpu.wait / len(self.zones)
        self.turn_ends = time.monotonic() + self.turn_seconds

    def obtain(self, seconds: float) -> Node:
        """Return a ready slice: the one that we have, or else a new one, after queueing for at most `seconds`."""
        deadline = time.monotonic() + seconds
        pauses = api.pauses()
        while True:
            for zone in self.zones:
                self._look(zone)
            standing = [zone for zone in self.zones if zone.state]
            granted = [zone for zone in standing if zone.state in GRANTED]
            has_tried = standing or any(zone.problem for zone in self.zones)
            if granted:
                furthest = max(granted, key=lambda zone: zone.state == State.ACTIVE)
                if node := self._take(furthest, standing):
                    return node
            elif has_tried and time.monotonic() >= deadline:
                if self._withdraw(standing):
                    raise self._time_is_up(seconds)
            elif not standing or time.monotonic() >= self.turn_ends:
                self._ask_next(standing, deadline)
            if all(zone.ask_again_at == math.inf for zone in self.zones):
                raise BadInput(self._problems())
            time.sleep(next(pauses))

    def _look(self, zone: _Zone) -> None:
        """Note the state of the zone's request. A dead one is deleted, since it still counts against the quota."""
        if zone.ask_again_at == math.inf:
            return
        resource = api.get(zone.path)
        if resource is None:
            if zone.state or zone.is_new:
                self._fail(zone, NoCapacity("the request has vanished"))
        elif not (zone.state or zone.is_new or api.purpose(resource)):
            self._fail(zone, BadInput(f"{zone.path} exists, and podtune did not create it"))
        elif resource.state.state in DEAD:
            resource = _settled(resource)
            self._discard(zone, resource.state.state.name, _failure(resource))
        else:
            self._show_state(zone, resource.state.state)

    def _ask_next(self, standing: list[_Zone], deadline: float) -> None:
        """Join the queue of the zone whose turn it is, if there is one."""
        free = [zone for zone in self.zones if not zone.state and zone.ask_again_at <= time.monotonic()]
        if not free:
            return
        if not self.is_resuming and not self._withdraw(standing):
            return
        for zone in sorted(free, key=lambda zone: zone.asked_at):
            try:
                self._request(zone, max(deadline - time.monotonic(), 0))
                self.turn_ends = time.monotonic() + self.turn_seconds
                return
            except (NoCapacity, BadInput) as error:
                self._fail(zone, error)

    def _request(self, zone: _Zone, seconds: float) -> None:
        message = f"Requesting {self.name}, a {self.tpu.capacity} {self.tpu.type} in {zone.name}"
        self.on_event(LogEvent(message=message))
        zone.asked_at = time.monotonic()
        labels = {api.LABEL: "run" if self.lease_uri else "pod"}
        metadata = provisioning.node_metadata(self.compute, zone.path, self.lease_uri)
        public = provisioning.has_external_addresses(self.compute.ssh)
        api.create(self.tpu, zone.name, self.name, seconds, public=public, labels=labels, metadata=metadata)
        zone.is_new = True

    def _withdraw(self, zones: list[_Zone]) -> bool:
        """Leave these zones' queues. Return False if one of them has just granted the slice."""
        for zone in zones:
            if not api.withdraw(zone.path):
                return False
            assert zone.state
            zone.problem = NoCapacity(f"still {zone.state.name} when its time was up")
            zone.state = None
            zone.is_new = False
        return True

    def _take(self, zone: _Zone, standing: list[_Zone]) -> Node | None:
        """Wait for a granted slice, and give up the other requests. Return None if the slice fails."""
        others = [other for other in standing if other is not zone]
        self._withdraw([other for other in others if other.state not in GRANTED])
        node = self._await_node(zone)
        if node:
            for other in others:
                api.delete(other.path, is_ours=True)
        return node

    def _await_node(self, zone: _Zone) -> Node | None:
        began = time.monotonic()
        last_provisioning = began
        pauses = api.pauses()
        while (resource := api.get(zone.path)) and resource.state.state in GRANTED:
            self._show_state(zone, resource.state.state)
            if zone.state == State.PROVISIONING:
                last_provisioning = time.monotonic()
                if last_provisioning - began > PROVISION_SECONDS:
                    raise PodtuneError(f"{zone.path} has been PROVISIONING for {PROVISION_SECONDS // 3600} hours")
            else:
                node = api.node(zone.path)
                if node and provisioning.is_ready(node):
                    return node
                is_lost = node and (node.state in provisioning.LOST or provisioning.is_unhealthy(node))
                if is_lost or time.monotonic() - last_provisioning > NODE_SECONDS:
                    self._discard(zone, provisioning.condition(node) if node else "without a node", None)
                    return None
            time.sleep(next(pauses))
        return None

    def _discard(self, zone: _Zone, condition: str, cause: PodtuneError | None) -> None:
        """Say what became of a request, and only then delete it."""
        if zone.is_new:
            self._fail(zone, cause or NoCapacity(f"the new slice was {condition} at once"))
        else:
            message = f"{self.name} is {condition}: replacing it" + (f". {cause}" if cause else "")
            self.on_event(LogEvent(level="warning", message=message))
            zone.state = None
            self.zones.sort(key=lambda other: other is not zone)  # The zone that had a slice is asked first.
        api.delete(zone.path, is_ours=True)

    def _fail(self, zone: _Zone, problem: PodtuneError) -> None:
        self.on_event(LogEvent(level="warning", message=f"{zone.name}: {problem}"))
        zone.problem = problem
        zone.state = None
        zone.is_new = False
        zone.failures += 1
        may_pass = isinstance(problem, NoCapacity) or (self.is_resuming and isinstance(problem, QuotaInUse))
        backoff = min(5 * 2**zone.failures, LONGEST_BACKOFF)
        zone.ask_again_at = time.monotonic() + backoff if may_pass else math.inf

    def _show_state(self, zone: _Zone, state: State) -> None:
        if state != zone.state:
            zone.state = state
            self.on_event(LogEvent(message=f"{self.name} is {state.name} in {zone.name}"))

    def _time_is_up(self, seconds: float) -> NoCapacity:
        key = "resume_wait" if self.is_resuming else "wait"
        return NoCapacity(
            f"no {self.tpu.capacity} {self.tpu.type} in {seconds:.0f} s. Raise compute.tpu.{key}, add zones, or ask "
            f"for a smaller type or another capacity.\n{self._problems()}"
        )

    def _problems(self) -> str:
        return "\n".join(f"{zone.name}: {zone.problem}" for zone in self.zones if zone.problem)


def _settled(resource: tpu_v2.QueuedResource) -> tpu_v2.QueuedResource:
    """Return the request once it is no longer SUSPENDING. Only then does it tell why it failed."""
    deadline = time.monotonic() + NODE_SECONDS
    pauses = api.pauses()
    while resource.state.state == State.SUSPENDING and time.monotonic() < deadline:
        time.sleep(next(pauses))
        later = api.get(resource.name)
        if later is None:
            break
        resource = later
    return resource


def _failure(resource: tpu_v2.QueuedResource) -> PodtuneError | None:
    error = resource.state.failed_data.error
    if not error.message:
        return None
    return api.explained(exceptions.from_grpc_status(error.code, error.message)) or NoCapacity(error.message)
