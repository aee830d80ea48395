"""What every flow that takes a recipe shares."""

import functools
from collections.abc import Callable
from typing import Annotated, Any, ParamSpec, TypeVar

from prefect import Flow, flow
from prefect.states import Failed
from pydantic import WithJsonSchema

from tasks import warnings
from tasks.dispatch import leases, registry
from tpu_engine.errors import Rejected, Stopped

P = ParamSpec("P")
R = TypeVar("R")
# Untyped in the schema, the UI's form shows a JSON box; for a dict that may be None it shows no field at all.
Overrides = Annotated[dict[str, Any] | None, WithJsonSchema({})]


def starting_from(source: str) -> dict[str, Any]:
    """Overrides that put a run's model in the place of a recipe's own."""
    return {"model.source": source, "model.revision": None, "model.config": {}, "model.from_scratch": False}


def free_workers(flow: Any, flow_run: Any, state: Any) -> None:
    """A cancelled flow frees its own workers, but is killed after 30 s. This finishes the work, in a new process."""
    for entry in registry.entries():
        if entry["flow_run"] == str(flow_run.id) and leases.free_if_abandoned(entry["uri"]):
            registry.discard(entry["uri"])


def pipeline(name: str) -> Callable[[Callable[P, R]], Flow[P, R]]:
    """A crash frees nothing, on purpose: a retry finds the job still running, and `reap` comes if none does."""

    def decorate(function: Callable[P, R]) -> Flow[P, R]:
        @functools.wraps(function)
        def with_named_ends(*arguments: P.args, **options: P.kwargs) -> Any:
            try:
                with warnings.collecting() as found:
                    result = function(*arguments, **options)
                return result | {"warnings": found} if isinstance(result, dict) else result
            except (Rejected, Stopped) as end:  # Prefect shows the state's name, and a caller still gets the error.
                return Failed(name=type(end).__name__, message=str(end), data=end)

        return flow(name=name, on_cancellation=[free_workers])(with_named_ends)

    return decorate
