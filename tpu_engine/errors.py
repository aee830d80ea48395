"""The failures that a retry cannot mend, each with its exit code. Any other exception may be transient."""


class PodtuneError(Exception):
    """The work failed for a known cause, which the message names."""

    exit_code = 1


class BadInput(PodtuneError):
    """The recipe, the data, the model or the credentials are wrong."""

    exit_code = 2


class Stopped(PodtuneError):
    """Training saved a checkpoint and stopped early; the same command resumes it."""

    exit_code = 75
    result: dict[str, object] | None = None  # The run so far, as in its result.json.


class HostFailure(Exception):
    """A job's process died for no known cause, or its host was lost. No `PodtuneError`: another try may succeed."""

    exit_code = 1


def for_exit_code(code: int) -> type[PodtuneError]:
    return {kind.exit_code: kind for kind in PodtuneError.__subclasses__()}.get(code, PodtuneError)
