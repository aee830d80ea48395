"""Warnings are logged when they arise, and listed again in the result and the report."""

import contextlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar

# Each open command or flow has a list here, outermost first.
_collectors: ContextVar[tuple[list[str], ...]] = ContextVar("warnings", default=())


@contextlib.contextmanager
def collecting() -> Iterator[list[str]]:
    """Yield a list that gains each warning given inside the block, by nested flows too."""
    found: list[str] = []
    token = _collectors.set((*_collectors.get(), found))
    try:
        yield found
    finally:
        _collectors.reset(token)


def warn(sentence: str, logger: logging.Logger | logging.LoggerAdapter | None = None) -> None:
    """Add a warning to the result, once. Inside a flow, give its logger, so that the warning is seen at once."""
    if sentence in collected():
        return
    for found in _collectors.get():
        if sentence not in found:
            found.append(sentence)
    if logger:
        logger.warning(sentence)


def collected() -> list[str]:
    """Return the warnings of the innermost flow or command so far."""
    collectors = _collectors.get()
    return list(collectors[-1]) if collectors else []
