"""Commands reach a host through the system's ssh, with the user's own config and known hosts."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tpu_engine.errors import BadInput, DiskFull, HostFailure
from tpu_engine.recipe.compute import Ssh
from tpu_engine.storage.disk import mentions_full_disk

T = TypeVar("T")
R = TypeVar("R")
SSH_FAILED = 255
GCLOUD_FAILED = "ERROR: (gcloud."  # It exits with 1 then, as the remote command may.
NOT_FOUND = 127
# Never prompt, and notice a dead host in about 15 s.
OPTIONS = ["-T", "-oBatchMode=yes", "-oConnectTimeout=15", "-oServerAliveInterval=5", "-oServerAliveCountMax=3"]
REMEDIES = {
    "Host key verification failed": "connect once with plain ssh, to check and record the host's key",
    "Permission denied": "set compute.ssh.user and compute.ssh.key or, under OS Login, compute.ssh.via: gcloud",
    "gcloud auth login": "run `gcloud auth login`",
    "v5.channel.k8s.io": "podtune needs Kubernetes 1.30 or later, and no proxy that holds back that protocol",
    "Could not resolve hostname": "check the name in compute.hosts",
    "Can't open user config": "check compute.ssh.config",
}
_open: set[subprocess.Popen[bytes]] = set()


class CommandNotFound(HostFailure):
    """The host's shell has no such program."""


class Unreachable(HostFailure):
    """ssh did not get through. `remedy` is set if it gave a cause that waiting seldom mends."""

    def __init__(self, host: str, output: str) -> None:
        self.remedy = next((remedy for sign, remedy in REMEDIES.items() if sign in output), None)
        super().__init__(f"cannot reach {host}: {output.strip()[-500:]}" + (f" ({self.remedy})" if self.remedy else ""))


@dataclass(frozen=True)
class Host:
    """A host is a machine, described by the command that runs shell code on it."""

    name: str
    before: tuple[str, ...]  # These words, such as ssh, come before and after the remote command.
    after: tuple[str, ...] = ()
    environment: Callable[[], dict[str, str]] = field(default=dict, compare=False)
    """It is called for each connection, and gives the command variables of its own, such as a token."""

    @contextlib.contextmanager
    def connect(self, command: str, **streams: Any) -> Iterator[subprocess.Popen[bytes]]:
        """Start a command on the host, and end the connection after the block.

        `command` is shell code, in which the caller has quoted any text that is not its own.
        """
        env = {**os.environ, **self.environment()}
        try:
            # ssh gets a session of its own, so that Ctrl-C and Cancel leave us a connection to stop the job over.
            process = subprocess.Popen([*self.before, command, *self.after], env=env, start_new_session=True, **streams)
        except FileNotFoundError:
            raise BadInput(f"{self.before[0]} is not installed on this machine") from None
        _open.add(process)
        with contextlib.suppress(BrokenPipeError), process:
            try:
                yield process
            finally:
                _open.discard(process)
                _end(process)

    def run(self, command: str, stdin: bytes = b"", timeout: float | None = 120) -> str:
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with self.connect(command, **pipes) as process:
            try:
                output, errors = (text.decode(errors="replace") for text in process.communicate(stdin, timeout))
            except subprocess.TimeoutExpired:
                raise Unreachable(self.name, f"no answer in {timeout:.0f} s") from None
        if (
            process.returncode == SSH_FAILED
            or process.returncode < 0
            or (process.returncode and GCLOUD_FAILED in errors)
        ):
            raise Unreachable(self.name, errors)
        if process.returncode == NOT_FOUND:
            raise CommandNotFound(f"{self.name}: {errors.strip()[-2000:]}")
        if process.returncode and mentions_full_disk(errors):
            raise DiskFull(f"podtune's cache on {self.name}")
        if process.returncode:
            raise HostFailure(f"{self.name}: {errors.strip()[-2000:]}")
        return output


def ssh_host(name: str, destination: str, settings: Ssh, *options: str) -> Host:
    given = {"-F": settings.config, "-l": settings.user, "-i": settings.key}
    flags = [word for flag, value in given.items() if value for word in (flag, value)]
    return Host(name, ("ssh", *flags, *OPTIONS, *options, "--", destination))


def on_all(hosts: Sequence[T], work: Callable[[T], R]) -> list[R]:
    """Call `work` for every host at once. An interrupt hangs up, so that nothing waits for a slow installation."""
    with ThreadPoolExecutor(max(len(hosts), 1)) as pool:
        others = set(_open)
        try:
            return list(pool.map(work, hosts))
        except BaseException as error:
            if not isinstance(error, Exception):
                for process in _open - others:
                    _end(process)
            raise


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # gcloud and ProxyCommand have children.
