"""Tools, environments and rewards are called here, with limits on their time. Nothing here loads JAX."""

import asyncio
import contextlib
import functools
import inspect
import queue
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from tpu_engine.errors import BadInput, PodtuneError

T = TypeVar("T")
RETRY_DELAYS = (1, 5)  # A failure is tried again after each of so many seconds.


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Return the loop that all the user's coroutines share, since a client is bound to the one that it first used."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="user-coroutines", daemon=True).start()
    return loop


def start(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(coroutine, _event_loop())


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


class CallThread:
    """Plain functions run on this thread in turn. One that never returns does not keep the process from ending."""

    def __init__(self) -> None:
        self.inbox: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="user-calls", daemon=True).start()

    def call(self, action: Callable[[], T]) -> Awaitable[T]:
        future: Future[T] = Future()
        self.inbox.put((action, future))
        return asyncio.wrap_future(future)

    def close(self) -> None:
        self.inbox.put(None)

    def _work(self) -> None:
        for action, future in iter(self.inbox.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(action())
                except (StopIteration, SystemExit) as error:  # Neither can pass through an event loop.
                    future.set_exception(RuntimeError(repr(error)))
                except Exception as error:
                    future.set_exception(error)


class TimeIsUp(TimeoutError):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"no result within {seconds:g} s")


async def within(seconds: float, awaitable: Awaitable[T]) -> T:
    try:
        async with asyncio.timeout(seconds) as limit:
            return await awaitable
    except TimeoutError:
        if limit.expired():
            raise TimeIsUp(seconds) from None
        raise


class _Interruption(BaseException):
    """This passes through the `except Exception` that a user's function may have around its requests."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Interrupt the main thread if the block takes too long.

    Plain rewards run there because math-verify, which many use, needs its alarm signal. So this takes another.
    """

    def interrupt(*_: object) -> None:
        raise _Interruption

    previous = signal.signal(signal.SIGUSR2, interrupt)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR2))
    try:
        try:
            timer.start()
            yield
        finally:
            timer.cancel()
            timer.join()
    except _Interruption:
        raise TimeIsUp(seconds) from None
    finally:
        signal.signal(signal.SIGUSR2, previous)


def retried(attempt: Callable[[], T]) -> T:
    for delay in RETRY_DELAYS:
        with _unless_it_may_pass():
            return attempt()
        time.sleep(delay)
    return attempt()


async def retried_async(attempt: Callable[[], Awaitable[T]]) -> T:
    for delay in RETRY_DELAYS:
        with _unless_it_may_pass():
            return await attempt()
        await asyncio.sleep(delay)
    return await attempt()


@contextlib.contextmanager
def _unless_it_may_pass() -> Iterator[None]:
    """Suppress a failure of the user's code. Bad input would only be refused again."""
    try:
        yield
    except PodtuneError as error:
        if isinstance(error, BadInput):
            raise
