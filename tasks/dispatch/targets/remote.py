"""The `ssh` and `tpu` targets: one detached job a host, started again for as long as that can help."""

import time
import uuid

from tasks.dispatch import pod_config
from tasks.dispatch.bootstrap import Agent, set_up
from tasks.dispatch.connection import Host, Unreachable, on_all
from tasks.dispatch.follow import RemoteRank
from tasks.dispatch.gang import Event, Gang, OnEvent, log
from tasks.dispatch.tokens import host_environment
from tpu_engine.errors import BadInput, HostFailure, PodtuneError, Stopped
from tpu_engine.job import Job
from tpu_engine.process import SAVE_SECONDS
from tpu_engine.recipe.compute import Compute

CANCEL_SECONDS = 15  # Prefect kills a cancelled flow after 30 s, and the slice is still to be deleted.
BOOT_SECONDS = 300  # A new slice takes a while to accept our key.


class RemoteWorkers:
    def __init__(self, compute: Compute, lease_uri: str) -> None:
        self.compute, self.lease_uri = compute, lease_uri
        self.agents: list[Agent] = []

    def run(self, job: Job, on_event: OnEvent) -> Event:
        failures = furthest = 0

        def watch(event: Event) -> None:
            nonlocal failures, furthest
            if event["event"] == "step" and event["step"] > furthest:
                failures, furthest = 0, event["step"]
            on_event(event)

        while True:
            try:
                return self._try(job, watch)
            except (HostFailure, Stopped) as error:
                # On a slice that we can replace, SIGTERM is the notice of a preemption.
                if isinstance(error, Stopped) and (self.compute.target != "tpu" or "time limit" in str(error)):
                    raise
                if (failures := failures + 1) > self.compute.restarts:
                    raise PodtuneError(
                        f"{failures} tries in a row got no further (compute.restarts): {error}"
                    ) from None
                pause = min(2 ** (failures - 1), 60)
                on_event(log(f"{error}\nResuming in {pause} s ({failures} of {self.compute.restarts})", "warning"))
                time.sleep(pause)

    def _try(self, job: Job, on_event: OnEvent) -> Event:
        hosts = pod_config.acquire(self.compute, self.lease_uri, on_event)
        if hosts != [agent.host for agent in self.agents]:
            self.agents = self._set_up(hosts, on_event)
        attempt = self._attach_or_start(job, on_event)
        ranks = [RemoteRank(agent, attempt) for agent in self.agents]
        try:
            return Gang(ranks, on_event).run(self.compute.max_silence, CANCEL_SECONDS)
        finally:
            for rank in ranks:
                rank.hang_up()

    def _set_up(self, hosts: list[Host], on_event: OnEvent) -> list[Agent]:
        on_event(log(f"Setting up {len(hosts)} host(s)"))
        deadline = time.monotonic() + BOOT_SECONDS
        while True:
            try:
                agents = on_all(hosts, lambda host: set_up(host, self.compute))
                break
            except Unreachable as error:
                if self.compute.target == "ssh" and error.remedy:
                    raise BadInput(str(error)) from None
                is_booting = self.compute.target == "tpu" and time.monotonic() < deadline
                if not is_booting or pod_config.find(self.compute, self.lease_uri) != hosts:
                    raise
                time.sleep(3)
        for agent, answer in zip(agents, on_all(agents, lambda a: a.ask("sees", uri=self.lease_uri)), strict=True):
            if answer["problem"]:
                raise (BadInput if answer["final"] else HostFailure)(
                    f"store: {agent.host.name} cannot read and write it ({answer['problem']}). Use a folder that all "
                    "machines mount, or gs:// with roles/storage.objectAdmin for the hosts' service account"
                )
        return agents

    def _attach_or_start(self, job: Job, on_event: OnEvent) -> str:
        """The attempt to follow: one that is running on every host, or a new one once the hosts are free."""
        told = None
        while True:
            states = on_all(self.agents, lambda agent: agent.ask("status"))
            ours = [state for state in states if state["running"] and state.get("run") == self.lease_uri]
            whole = len(ours) == len(states) and len({state["attempt"] for state in ours}) == 1
            if whole and all(state["job"] == job.id and not state.get("stopping") for state in ours):
                on_event(log(f"Reattached to {job.id}"))
                return ours[0]["attempt"]
            taken = [s for s in states if (s["running"] or s["reserved"]) and s.get("run") != self.lease_uri]
            if ours:  # The rest of a failed attempt cannot save; a whole one, of another stage or setting, can.
                stop_jobs(self.agents, self.lease_uri, SAVE_SECONDS if whole else 0)
            elif taken:
                if told != (told := taken[0].get("job", "a local run")):
                    on_event(log(f"Waiting for the hosts, which are busy with {told}"))
                time.sleep(3)
            elif attempt := self._start(job):
                on_event(log(f"Started {job.id} on {', '.join(agent.host.name for agent in self.agents)}"))
                return attempt

    def _start(self, job: Job) -> str | None:
        attempt = f"{job.id}-{uuid.uuid4().hex[:8]}"

        def start(rank: int, coordinator: str) -> Event:
            peers = {"RANK": rank, "PROCESSES": len(self.agents), "COORDINATOR": coordinator}
            return self.agents[rank].ask(
                "start",
                job=job.id,
                attempt=attempt,
                run=self.lease_uri,
                spec=job.model_dump_json(),
                env={**host_environment(), **self.compute.env, **{f"PODTUNE_{k}": str(v) for k, v in peers.items()}},
                orphan_timeout=self.compute.orphan_timeout,
            )

        # The first host goes first, so that two runs cannot each take half of a slice.
        if not (first := start(0, self.compute.coordinator or ""))["started"]:
            return None
        rest = on_all(range(1, len(self.agents)), lambda rank: start(rank, first["coordinator"]))
        return attempt if all(answer["started"] for answer in rest) else None


def stop_jobs(agents: list[Agent], run: str | None, patience: float) -> list[Event]:
    return on_all(agents, lambda agent: agent.ask("stop", run=run, patience=patience))
