"""These records are the orchestrator's requests to a host's agent, and the agent's answers.

They are dataclasses because an agent starts for every request, and Pydantic would be most of its time.
"""

import dataclasses
import json
from dataclasses import dataclass, field
from enum import StrEnum
from typing import ClassVar, Self

ANSWER_MARK = "@agent "  # Login scripts and gcloud print to stdout too.


@dataclass(kw_only=True)
class Message:
    """A message has flat fields, and travels as one line of JSON."""

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read a message. A host's files may be another version's, so unknown fields are left out."""
        names = {each.name for each in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in json.loads(text).items() if name in names})


@dataclass(kw_only=True)
class AgentRequest(Message):
    """A request is one line of JSON on the agent's stdin."""

    verb: ClassVar[str]


@dataclass(kw_only=True)
class StatusRequest(AgentRequest):
    verb = "status"


@dataclass(kw_only=True)
class CurrentJob(Message):
    """current.json holds a host's newest job. All is unset if there was none, or a local run came after it."""

    run: str | None = None  # This is the URI of the run's lease.
    job: str | None = None
    attempt: str | None = None
    offset: int = 0  # The job begins here in the attempt's log, which has the process's earlier jobs too.
    pid: int | None = None  # This is the supervisor's process id.
    stopping: bool = False


@dataclass(kw_only=True)
class HostStatus(CurrentJob):
    """A status says what a host is doing now."""

    running: bool  # If true, a job's process has the host.
    waiting: bool  # If true, that process has finished its job, and waits for the next.
    reserved: bool  # If true, the host is kept for the run's next stage.
    chips: int  # The host has this many TPU chips or GPUs.


@dataclass(kw_only=True)
class StartRequest(AgentRequest):
    verb = "start"
    job: str
    attempt: str
    run: str
    spec: str  # This is the `Job`, as JSON.
    env: dict[str, str] = field(repr=False)  # It holds tokens.
    orphan_timeout: float
    max_silence: float


@dataclass(kw_only=True)
class StartAnswer(Message):
    started: bool
    coordinator: str = ""


@dataclass(kw_only=True)
class DeliverRequest(AgentRequest):
    """This request gives the next job to an attempt's process, which has finished the one before."""

    verb = "deliver"
    job: str
    attempt: str
    spec: str  # This is the `Job`, as JSON.


@dataclass(kw_only=True)
class DeliverAnswer(Message):
    delivered: bool


@dataclass(kw_only=True)
class SuperviseRequest(AgentRequest):
    """An agent that starts a job sends this to the detached one that stays with it."""

    verb = "supervise"
    attempt: str
    lock: int  # This is the inherited descriptor of the host's lock.
    env: dict[str, str] = field(repr=False)  # Only the job gets these, or PODTUNE_CACHE would move the agent's files.
    orphan_timeout: float
    max_silence: float


@dataclass(kw_only=True)
class ProcessExit(Message):
    """This says how a job's process ended. A host keeps it in the attempt's exit.json."""

    code: int
    frozen: bool = False  # If true, it was killed because it stayed suspended.


class FollowMode(StrEnum):
    """A mode says what a follower wants of a job. The first three are an orchestrator's, and count as its heartbeat."""

    RUN = "run"
    STOP = "stop"
    KILL = "kill"
    WATCH = "watch"
    READ = "read"  # This sends the log so far, without waiting for more.


@dataclass(kw_only=True)
class FollowRequest(AgentRequest):
    verb = "follow"
    attempt: str
    offset: int
    mode: str  # This is a `FollowMode`.


@dataclass(kw_only=True)
class FollowAnswer(Message):
    """An answer holds a line of the log and the offset of the next.

    The last has no line, and holds the process's exit code if it has ended.
    """

    line: str | None = None
    offset: int = 0
    exit_code: int | None = None
    frozen: bool = False


@dataclass(kw_only=True)
class StopRequest(AgentRequest):
    verb = "stop"
    run: str | None  # None means any run.
    patience: float  # The job may save until it has been silent for so many seconds.


@dataclass(kw_only=True)
class StopAnswer(Message):
    stopped: str | None  # This is the job's id, if one was running.


@dataclass(kw_only=True)
class StoreRequest(AgentRequest):
    verb = "check-store"
    uri: str


@dataclass(kw_only=True)
class StoreAnswer(Message):
    problem: str | None = None
    is_permanent: bool = False


@dataclass(kw_only=True)
class TpuRequest(AgentRequest):
    verb = "tpu"
    evict: bool = False


@dataclass(kw_only=True)
class TpuAnswer(Message):
    chips: int
    holders: str


@dataclass(kw_only=True)
class GpuRequest(AgentRequest):
    verb = "gpu"


@dataclass(kw_only=True)
class GpuAnswer(Message):
    gpus: int
    has_plugin: bool


@dataclass(kw_only=True)
class VersionsRequest(AgentRequest):
    verb = "versions"
    names: list[str]


@dataclass(kw_only=True)
class VersionsAnswer(Message):
    versions: dict[str, str]
