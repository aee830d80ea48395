"""Reports go to the Prefect server in the background, so a server that is dead or hangs costs a run nothing.

Prefect is imported late, because `podtune pod` needs this module and not Prefect.
"""

import threading
from collections.abc import Callable

from tasks.reporting.warnings import warn
from tpu_engine.protocol.background import Outbox

PATIENCE_SECONDS = 20
INCOMPLETE = "The Prefect server did not take every report, so its page for this run is incomplete."

_outbox = Outbox(PATIENCE_SECONDS)
_silent = threading.Event()


def send(call: Callable[[], object]) -> None:
    """Make a call to the server in the background."""
    _warn_of_losses()
    _outbox.send(call)


def send_if_idle(call: Callable[[], object]) -> None:
    """Send a report that the next one replaces, unless an earlier call is still on its way."""
    _warn_of_losses()
    if _outbox.is_idle:
        _outbox.send(call)


def flush() -> bool:
    """Wait a bounded time for the reports that are on their way, and say whether the server is there."""
    from prefect import get_client

    answered = threading.Event()

    def ask() -> None:
        with get_client(sync_client=True) as client:
            if error := client.api_healthcheck():
                raise error
        answered.set()

    _outbox.send(ask)
    try:
        _outbox.flush()
    finally:  # A signal may cut the wait short.
        if answered.is_set():
            _silent.clear()
        else:
            _silent.set()
    _warn_of_losses()
    return not is_silent()


def is_silent() -> bool:
    """Tell whether the server failed to answer at the last `flush`."""
    return _silent.is_set()


def _warn_of_losses() -> None:
    if _outbox.take_problem():
        from prefect.logging import get_logger

        warn(INCOMPLETE, get_logger("podtune"))
