"""A job reports to the orchestrator in events. Each travels as one marked line of JSON in the job's output."""

import json
import sys
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from tpu_engine.errors import StopReason, printable

EVENT_MARK = "@podtune "
Level = Literal["info", "warning"]
StageResult = dict[str, Any]
"""This is a stage's result as JSON, which the job's launcher passes on unread."""


class JoinedEvent(BaseModel):
    """The process has its devices and its peers, and begins a job. Only the leader's reports reach the user."""

    event: Literal["joined"] = "joined"
    leader: bool
    devices: int
    platform: str


class LogEvent(BaseModel):
    """This event carries a sentence for the user. A warning is also listed in the run's result."""

    event: Literal["log"] = "log"
    level: Level = "info"
    message: str


class StepEvent(BaseModel, extra="allow"):
    """This event carries a row of metrics.jsonl and the run's number of steps. Other fields depend on the method."""

    event: Literal["step"] = "step"
    steps: int
    step: int

    @property
    def figure(self) -> str:
        """Name the field that a progress line shows. Where that is not the loss, `shown_figure` names it."""
        return getattr(self, "shown_figure", "loss")

    def figure_in_words(self) -> str:
        return f"{printable(self.figure)} {self.model_dump()[self.figure]:.4f}"

    def figures_in_words(self) -> str:
        """Word the shown figure and the speed, for a progress line."""
        return f"{self.figure_in_words()}, {self.model_dump()['tokens_per_second']:,.0f} tokens/s"


class ProgressEvent(BaseModel):
    """This event says how far one process has come with its share of long work, and shows that the job is alive."""

    event: Literal["progress"] = "progress"
    work: str  # The user sees this name, such as "writing the export".
    done: int
    total: int


class ResultEvent(BaseModel):
    """This is the last event of a job that succeeded. The process may then wait for another job."""

    event: Literal["result"] = "result"
    stage: str
    result: StageResult


class ErrorEvent(BaseModel):
    """This is the last event of a job that failed. Without an exit code the cause is unknown, and a retry may work."""

    event: Literal["error"] = "error"
    message: str
    exit_code: int | None = None
    stop_reason: StopReason | None = None


class OutputEvent(BaseModel):
    """This event carries an unmarked line, as a library printed it."""

    event: Literal["output"] = "output"
    message: str
    host: str = "local"


class NoticeEvent(BaseModel):
    """A launcher says this about one host. It is shown whether or not that host leads."""

    event: Literal["notice"] = "notice"
    level: Level
    message: str


class ExitEvent(BaseModel):
    """The launcher says that the process has ended. Without a code its host was lost, and the message says how."""

    event: Literal["exit"] = "exit"
    code: int | None
    frozen: bool = False
    message: str = ""


Event = (
    JoinedEvent
    | LogEvent
    | StepEvent
    | ProgressEvent
    | ResultEvent
    | ErrorEvent
    | OutputEvent
    | NoticeEvent
    | ExitEvent
)
OnEvent = Callable[[Event], None]
_EVENTS: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="event")])


def emit(event: Event) -> None:
    """Send an event to the orchestrator."""
    sys.stdout.write(EVENT_MARK + json.dumps(event.model_dump()) + "\n")  # Pydantic's JSON would make NaN null.
    sys.stdout.flush()


def parse_event(line: str) -> Event:
    """Parse a line of a job's output. A line that holds no event becomes an `OutputEvent`."""
    try:
        return _EVENTS.validate_python(json.loads(line.partition(EVENT_MARK)[2]))
    except ValueError:
        return OutputEvent(message=line.rstrip())


def print_log(event: Event) -> None:
    """Print log events, for a command that runs no job and so gets no others."""
    if isinstance(event, LogEvent):
        print(printable(event.message), file=sys.stderr)
