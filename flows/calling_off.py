"""A flow stops when its run is suspended, paused, ended or deleted on the Prefect server.

Prefect signals a flow only when a worker cancels it. It notices a suspension between tasks, which may be days later,
and takes a suspended run straight to Cancelled, with no signal and no hook. So the flow asks for its own state.
"""

import contextlib
import contextvars
import signal
import sys
import threading
from collections.abc import Iterator
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound
from prefect.states import State

from tasks.prefect_internals import Pause, TerminationSignal

POLL_SECONDS = 5
LEFT_EVENT = "podtune.flow-run.left"  # It says that a flow's heartbeats end on purpose, though its state may not.
WAKE_UP = signal.SIGURG  # It is ignored by default, so one that comes after the flow has ended does no harm.


class CalledOff(TerminationSignal):
    """The server has the run in a state in which it must not work. Stages and jobs treat it as they do Cancel."""

    def __init__(self, state: State | None) -> None:
        super().__init__(signal.SIGTERM)
        self.state = state  # It is None if the run was deleted.

    def __str__(self) -> str:
        return f"the run is {self.state.name} in Prefect" if self.state else "the run was deleted in Prefect"

    @property
    def is_suspension(self) -> bool:
        """Tell whether the run is suspended, so that Resume will start it again in a new process."""
        return bool(self.state and self.state.is_paused() and self.state.state_details.pause_reschedule)


class _Watch:
    """A watch polls the states of a flow and its subflows from another thread, and interrupts the main thread once."""

    def __init__(self) -> None:
        self.flow_runs: list[UUID] = []  # The outermost comes first.
        self.cancelling: set[UUID] = set()
        self.found: CalledOff | None = None
        self.is_over = threading.Event()

    def poll(self) -> None:
        while not self.is_over.wait(POLL_SECONDS):
            # A server that is away has called nothing off.
            with contextlib.suppress(Exception), get_client(sync_client=True) as client:
                reasons = (self._reason_to_stop(client, flow_run) for flow_run in list(self.flow_runs))
                self.found = next(filter(None, reasons), None)
            if self.found:
                signal.pthread_kill(threading.main_thread().ident or 0, WAKE_UP)
                return

    def interrupt(self, *_: object) -> None:
        """Handle the wake-up signal. A flow that is leaving already, as after Cancel or Ctrl-C, is left to finish."""
        is_leaving = isinstance(sys.exception(), TerminationSignal | Pause | KeyboardInterrupt)
        if self.found and not is_leaving and not self.is_over.is_set():
            self.is_over.set()
            raise self.found

    def _reason_to_stop(self, client: SyncPrefectClient, flow_run: UUID) -> CalledOff | None:
        try:
            state = client.read_flow_run(flow_run).state
        except ObjectNotFound:  # A proxy whose server is away may say so too.
            return None if client.api_healthcheck() else CalledOff(None)
        if state is None or flow_run not in self.flow_runs:  # A subflow may have ended by itself meanwhile.
            return None
        if state.is_cancelling() and flow_run not in self.cancelling:  # If a worker has the run, it goes first.
            self.cancelling.add(flow_run)
            return None
        # A run is marked as crashed when its heartbeats do not arrive, and its retry wants the job to go on.
        is_ended = state.is_final() and not state.is_crashed()
        return CalledOff(state) if is_ended or state.is_paused() or state.is_cancelling() else None


_watch: contextvars.ContextVar[_Watch | None] = contextvars.ContextVar("watch", default=None)


def is_watched() -> bool:
    """Tell whether this code runs inside `watching`."""
    return _watch.get() is not None


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Raise `CalledOff` in the block if the current flow run is called off. Only the main thread can be interrupted."""
    context = FlowRunContext.get()
    if not (context and context.flow_run) or threading.current_thread() is not threading.main_thread():
        yield
        return
    with contextlib.ExitStack() as stack:
        watch = _watch.get() or stack.enter_context(_new_watch())
        if context.flow_run.id not in watch.flow_runs:
            watch.flow_runs.append(context.flow_run.id)
            stack.callback(watch.flow_runs.remove, context.flow_run.id)
        yield


@contextlib.contextmanager
def _new_watch() -> Iterator[_Watch]:
    watch = _Watch()
    handler_before = signal.signal(WAKE_UP, watch.interrupt)
    threading.Thread(target=contextvars.copy_context().run, args=(watch.poll,), daemon=True).start()
    token = _watch.set(watch)
    try:
        yield watch
    finally:
        watch.is_over.set()
        _watch.reset(token)
        signal.signal(WAKE_UP, handler_before or signal.SIG_DFL)
