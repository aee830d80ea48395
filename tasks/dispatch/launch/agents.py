"""The orchestrator sends its requests to a host's agent, `tpu_engine.worker.agent`, through this client."""

import shlex
from dataclasses import dataclass
from typing import TypeVar

from tasks.dispatch.launch.connection import CommandNotFound, Host, on_all
from tpu_engine.errors import BadInput, HostFailure
from tpu_engine.worker import messages

Answer = TypeVar("Answer", bound=messages.Message)
ANSWER_SECONDS = 120


@dataclass(frozen=True)
class Agent:
    """This client talks to the agent on a host that has our engine. `bootstrap.set_up` makes one."""

    host: Host
    python: str  # This shell code starts the host's Python with our engine on its path.
    installed: bool = False  # If true, libraries were installed just now.
    secrets: tuple[str, ...] = ()  # The values of these variables are masked in what is shown of the host's logs.

    def status(self) -> messages.HostStatus:
        return self._ask(messages.StatusRequest(), messages.HostStatus)

    def start(self, request: messages.StartRequest) -> messages.StartAnswer:
        return self._ask(request, messages.StartAnswer)

    def deliver(self, request: messages.DeliverRequest) -> bool:
        return self._ask(request, messages.DeliverAnswer).delivered

    def stop(self, run: str | None, patience: float) -> str | None:
        """End the job of `run`, or with None of any run, and return its id if there was one."""
        request = messages.StopRequest(run=run, patience=patience)
        return self._ask(request, messages.StopAnswer, timeout=None if patience else ANSWER_SECONDS).stopped

    def check_store(self, uri: str) -> messages.StoreAnswer:
        return self._ask(messages.StoreRequest(uri=uri), messages.StoreAnswer)

    def tpu(self, evict: bool = False) -> messages.TpuAnswer:
        return self._ask(messages.TpuRequest(evict=evict), messages.TpuAnswer)

    def gpu(self) -> messages.GpuAnswer:
        return self._ask(messages.GpuRequest(), messages.GpuAnswer)

    def versions(self, names: list[str]) -> dict[str, str]:
        return self._ask(messages.VersionsRequest(names=names), messages.VersionsAnswer).versions

    def command(self, verb: str) -> str:
        return shlex.join(["sh", "-c", f"{self.python} -P -m tpu_engine.worker.agent {verb}"])

    def _ask(
        self, request: messages.AgentRequest, answer: type[Answer], timeout: float | None = ANSWER_SECONDS
    ) -> Answer:
        line = request.to_json().encode() + b"\n"
        try:
            output = self.host.run(self.command(request.verb), line, timeout)
        except CommandNotFound:
            remedy = "run `podtune pod setup`, or check compute.python"
            raise BadInput(f"{self.host.name} has no such Python: {remedy}") from None
        return answer.from_json(marked_line(messages.ANSWER_MARK, output, self.host))


def stop_jobs(agents: list[Agent], run: str | None, patience: float) -> list[str | None]:
    """Stop a run's job on every host at once, and return the id of each job that was running."""
    return on_all(agents, lambda agent: agent.stop(run, patience))


def marked_line(mark: str, output: str, host: Host) -> str:
    """Return the rest of the line after `mark`, among whatever else the host's login printed."""
    if mark not in output:
        raise HostFailure(f"{host.name} gave no answer, but: {output[-500:]}")
    return output.partition(mark)[2].partition("\n")[0]
