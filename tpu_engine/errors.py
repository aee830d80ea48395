"""A `PodtuneError` is a failure that a retry cannot mend, and has an exit code.

Any other exception may be transient.
"""

import re
from enum import StrEnum
from typing import Any

_CONTROLS = re.compile("[\0-\b\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: object) -> str:
    """Spell out a text's control characters, so that data and model output cannot drive a terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], str(text))


class PodtuneError(Exception):
    """The work failed for a known cause, which the message names."""

    exit_code = 1
    result: Any = None  # This is the run so far, as in its result.json, if it got that far.

    def __str__(self) -> str:
        return printable(super().__str__())  # It may quote a user's file, and ends up in terminals and logs.


class BadInput(PodtuneError):
    """The recipe, the data, the model or the credentials are wrong."""

    exit_code = 2


class Rejected(PodtuneError):
    """The gate turned the model down. Its files are kept, and nothing is published."""

    exit_code = 3


class StopReason(StrEnum):
    """A reason says why a job stopped early, in the words of its message."""

    TIME_LIMIT = "the time limit"
    SIGNAL = "SIGTERM"
    PEER = "another host's request"


class Stopped(PodtuneError):
    """Training saved a checkpoint and stopped early; the same command resumes it."""

    exit_code = 75

    def __init__(self, message: str, reason: StopReason = StopReason.SIGNAL) -> None:
        super().__init__(message)
        self.reason = reason


class UserCodeFailure(PodtuneError):
    """A reward or an environment has failed for good. Every host raises this at once, so they can still save."""


class DiskFull(PodtuneError):
    """A write failed for want of space."""

    def __init__(self, place: str) -> None:
        super().__init__(place)  # An error is pickled by its arguments.

    def __str__(self) -> str:
        return f"the disk that holds {super().__str__()} is full. Make room there, and running it again carries on"


class SourceChanged(BadInput):
    """A model's or a data source's files are no longer those that the command began with."""

    def __init__(self, source: str) -> None:
        super().__init__(source)  # An error is pickled by its arguments.

    def __str__(self) -> str:
        return f"{super().__str__()} changed after this run began. Once it is as you want it, start the run again"


class DamagedConversion(PodtuneError):
    """A converted model in the store is not as it was written."""

    def __init__(self, folder: str) -> None:
        super().__init__(folder)

    def __str__(self) -> str:
        return f"the converted model at {super().__str__()} is damaged. Running the recipe again converts it anew"


class HostFailure(Exception):
    """A job's process died for no known cause, or its host was lost. Unlike a `PodtuneError`, this is worth a retry."""

    exit_code = 1


def for_exit_code(code: int) -> type[PodtuneError]:
    """Return the kind of error that a job's exit code stands for. Code 1 has many causes, and gives the base class."""
    return {kind.exit_code: kind for kind in (BadInput, Rejected, Stopped)}.get(code, PodtuneError)
