"""The remote targets share this launcher.

It runs jobs in one detached process on each host, and restarts them for as long as that can help.
"""

import functools
import time
import uuid
from collections.abc import Sequence
from typing import IO, ClassVar

from tasks.dispatch.launch.agents import Agent, stop_jobs
from tasks.dispatch.launch.bootstrap import set_up
from tasks.dispatch.launch.connection import Host, Unreachable, on_all
from tasks.dispatch.launch.follow import RemoteRank
from tasks.dispatch.launch.gang import Gang
from tasks.dispatch.launch.libraries import Extras, extras_for
from tasks.dispatch.launch.restarts import FurthestProgress
from tasks.dispatch.launch.tokens import host_settings, require_secrets, tokens
from tasks.dispatch.targets.protocol import Target
from tpu_engine.errors import BadInput, HostFailure, PodtuneError, Stopped, StopReason
from tpu_engine.protocol.events import LogEvent, OnEvent, StageResult
from tpu_engine.protocol.job import Job, RunJob
from tpu_engine.recipe.compute import Compute
from tpu_engine.storage import store
from tpu_engine.worker.messages import StartAnswer, StartRequest

STOP_PAUSES = (0, 1, 2, 4, 8, 15)  # These come before each try to reach a host whose job may be saving.


class RemoteTarget(Target):
    """This target launches on any hosts that a command can reach. A subclass finds, acquires and releases them."""

    is_remote = True
    boot_seconds: ClassVar[float] = 0
    """A host that was just acquired may refuse our connections for this long."""

    def __init__(self, compute: Compute, lease_uri: str) -> None:
        super().__init__(compute, lease_uri)
        self.agents: list[Agent] = []
        self.gang = Gang([])  # These are the last job's processes, which may be waiting for the next.
        self.is_reattached = False
        self.has_checkpoint = False
        self.unreached: list[Host] = []  # These hosts did not let us in while they had the time to boot.

    @classmethod
    def check_store(cls, store_root: str) -> None:
        if cls.is_replaceable and store.is_local(store_root):
            raise BadInput(
                f"store: a slice that is created for the run cannot read {store_root}; give a gs:// location"
            )

    @property
    def slice_name(self) -> str:
        """Name the run's slice. A run always asks for the same name, which is how a restarted flow finds its slice."""
        return f"podtune-{store.digest(self.lease_uri)}"

    @property
    def is_resuming(self) -> bool:
        """Tell whether the run has had hosts before, and so is worth a long wait for the next."""
        return self.has_launched or self.has_checkpoint

    def queue_seconds(self) -> float:
        """Return how long to queue for a slice."""
        tpu = self.compute.tpu
        assert tpu
        wait = max(tpu.wait, tpu.resume_wait) if self.is_resuming else tpu.wait
        return min(wait, self.time_limit.seconds_left())

    def coordinator(self) -> str:
        """Return the first host's address as the others see it.

        If this is empty, that host says where ssh reached it.
        """
        return self.compute.coordinator or ""

    def job_environment(self) -> dict[str, str]:
        """Return the variables that a job takes from this machine's environment."""
        return host_settings() | tokens(self.compute.secrets)

    def launch(self, job: Job, locks: Sequence[IO[str]], on_event: OnEvent) -> StageResult:
        require_secrets(self.compute)
        if self.is_replaceable and isinstance(job, RunJob) and job.run_dir and not self.is_resuming:
            self.has_checkpoint = bool(store.folders(store.join(job.run_dir, "checkpoints")))
        failures = 0  # This counts the failures in a row that made no progress.
        furthest = FurthestProgress()
        while True:
            try:
                return self._try(job, on_event, furthest)
            except (HostFailure, Stopped) as error:
                if isinstance(error, Stopped) and not self._is_preemption(error):
                    raise
                failures = 1 if furthest.take_advance() else failures + 1
                if failures > self.compute.restarts:
                    message = f"{failures} tries in a row got no further (compute.restarts): {error}"
                    raise PodtuneError(message) from None
                pause = min(2 ** (failures - 1), 60)
                message = f"{error}\nResuming in {pause} s ({failures} of {self.compute.restarts})"
                on_event(LogEvent(level="warning", message=message))
                time.sleep(pause)
                self.time_limit.check()

    def dismiss(self) -> None:
        self.gang.close()

    def stop_job(self, patience: float) -> None:
        """Stop the run's job on every host. On one that stays out of reach, the watchdog will do that."""
        known = {agent.host: agent for agent in self.agents}

        def stop(host: Host) -> None:
            for pause in STOP_PAUSES:
                time.sleep(pause)
                try:
                    agent = known.get(host) or set_up(host, self.compute, install=False)
                    agent.stop(self.lease_uri, patience)
                    return
                except Unreachable as error:
                    if error.remedy or not patience or self._is_gone(host):
                        return
                except (HostFailure, BadInput):
                    return

        on_all(self.find(), stop)

    def _is_gone(self, host: Host) -> bool:
        try:
            return host not in self.find()
        except Exception:  # The network that keeps us from the host keeps us from the service too.
            return False

    def _is_preemption(self, stop: Stopped) -> bool:
        return self.is_replaceable and stop.reason is not StopReason.TIME_LIMIT

    def _try(self, job: Job, on_event: OnEvent, furthest: FurthestProgress) -> StageResult:
        if self.gang.deliver(self.time_limit.with_time_spent(job)):
            self.time_limit.apply(job)
            self._announce_start(job, on_event)
        else:
            self.gang = self._new_gang(job, on_event)
        self.has_launched = True
        result = self.gang.run(job, on_event, furthest)
        if self.is_reattached:  # Those processes have the code and the tokens of the flow that started them.
            self.dismiss()
        return result

    def _new_gang(self, job: Job, on_event: OnEvent) -> Gang:
        self.meter.stop()  # The time in a queue is free.
        hosts = self.acquire(on_event)
        if self.is_replaceable:  # A slice of the run's own is billed while it is set up.
            self.meter.start(self._slice_chips())
        if hosts != [agent.host for agent in self.agents]:
            on_event(LogEvent(message=f"Setting up {len(hosts)} host(s)"))
            agents = self._set_up(hosts, extras_for(job.recipe))
            self._check_store_access(agents)
            self.agents = agents
        return Gang(self._attach_or_start(job, on_event))

    def _slice_chips(self) -> int:
        """Count the chips of the slice that the recipe names, or return 0 if it names no type."""
        return (self.compute.tpu and self.compute.tpu.chips()) or 0

    def _rank(self, agent: Agent, attempt: str, offset: int = 0) -> RemoteRank:
        """Make the rank that follows a host's process. It reconnects for as long as the job would go on without us."""
        is_gone = functools.partial(self._is_gone, agent.host)
        return RemoteRank(agent, attempt, patience=self.compute.orphan_timeout, is_gone=is_gone, offset=offset)

    def _announce_start(self, job: Job, on_event: OnEvent) -> None:
        names = ", ".join(agent.host.name for agent in self.agents)
        on_event(LogEvent(message=f"Started {job.id} on {names}"))

    def _set_up(self, hosts: list[Host], extras: Extras) -> list[Agent]:
        deadline = time.monotonic() + self.boot_seconds
        while True:
            try:
                return on_all(hosts, lambda host: set_up(host, self.compute, extras=extras))
            except Unreachable as error:
                if self.boot_seconds and self.find() != hosts:
                    raise
                if time.monotonic() >= deadline:
                    raise self._error_for_unreachable(error, hosts) from None
                time.sleep(3)

    def _error_for_unreachable(self, error: Unreachable, hosts: list[Host]) -> Exception:
        """Choose the error for hosts that keep us out.

        Those that are up and billed are not worth all of `compute.restarts`.
        """
        if error.remedy:
            return BadInput(str(error))
        if self.boot_seconds and hosts == self.unreached:
            return PodtuneError(f"{error}\nThe hosts are up: check that the network's firewall lets this machine in")
        self.unreached = hosts
        return error

    def _check_store_access(self, agents: list[Agent]) -> None:
        answers = on_all(agents, lambda agent: agent.check_store(self.lease_uri))
        for agent, answer in zip(agents, answers, strict=True):
            if answer.problem:
                kind = BadInput if answer.is_permanent else HostFailure
                raise kind(
                    f"store: {agent.host.name} cannot read and write it ({answer.problem}). Use a folder that all "
                    "machines mount, or gs:// with roles/storage.objectAdmin for the hosts' service account"
                )

    def _attach_or_start(self, job: Job, on_event: OnEvent) -> list[RemoteRank]:
        """Return the ranks of the job if it is running on every host, and else start it once the hosts are free."""
        announced = None
        while True:
            states = on_all(self.agents, Agent.status)
            ours = [state for state in states if state.running and state.run == self.lease_uri]
            theirs = [state for state in states if (state.running or state.reserved) and state.run != self.lease_uri]
            if not theirs:
                self.meter.start(self._slice_chips() or sum(state.chips for state in states))
            is_whole = len(ours) == len(states) and len({state.attempt for state in ours}) == 1
            is_at_work = all(state.job == job.id and not (state.stopping or state.waiting) for state in ours)
            self.is_reattached = is_whole and is_at_work
            if self.is_reattached:
                on_event(LogEvent(message=f"Reattached to {job.id}"))
                self.time_limit.apply(job)  # A restart counts from here.
                assert ours[0].attempt
                offsets = zip(self.agents, (state.offset for state in ours), strict=True)
                return [self._rank(agent, ours[0].attempt, offset) for agent, offset in offsets]
            if ours:  # The rest of a failed attempt cannot save; a whole one, of another stage or setting, can.
                stop_jobs(self.agents, self.lease_uri, self.compute.max_silence if is_whole else 0)
            elif theirs:
                occupant = theirs[0].job or "a local run"
                if occupant != announced:
                    on_event(LogEvent(message=f"Waiting for the hosts, which are busy with {occupant}"))
                    announced = occupant
                time.sleep(3)
            elif attempt := self._start(self.time_limit.apply(job)):
                self._announce_start(job, on_event)
                return [self._rank(agent, attempt) for agent in self.agents]

    def _start(self, job: Job) -> str | None:
        """Start a new attempt and return its name, or None if another run took a host first."""
        attempt = f"{job.id}-{uuid.uuid4().hex[:8]}"

        def start(rank: int, coordinator: str) -> StartAnswer:
            peers = {
                "PODTUNE_RANK": str(rank),
                "PODTUNE_PROCESSES": str(len(self.agents)),
                "PODTUNE_COORDINATOR": coordinator,
            }
            request = StartRequest(
                job=job.id,
                attempt=attempt,
                run=self.lease_uri,
                spec=job.model_dump_json(),
                env={**self.job_environment(), **self.compute.env, **peers},
                orphan_timeout=self.compute.orphan_timeout,
                max_silence=self.compute.max_silence,
            )
            return self.agents[rank].start(request)

        # The first host goes first, so that two runs cannot each take half of a slice.
        first = start(0, self.coordinator())
        if not first.started:
            return None
        rest = on_all(range(1, len(self.agents)), lambda rank: start(rank, first.coordinator))
        return attempt if all(answer.started for answer in rest) else None
