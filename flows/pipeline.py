"""The `pipeline` decorator makes a flow that survives its Prefect server and stops when it is called off."""

import functools
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Annotated, Any, ParamSpec, TypeVar

from prefect import Flow, get_client
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.events import emit_event
from prefect.events.related import tags_as_related_resources
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, State
from pydantic import WithJsonSchema

from flows.calling_off import LEFT_EVENT, CalledOff, is_watched, watching
from flows.endings import (
    completed_state,
    failed_state,
    hide_known_tracebacks,
    send_verdict_of,
    show_cancelled,
    what_is_kept,
)
from tasks.dispatch.leases import index, lease
from tasks.prefect_internals import Abort, Pause, leave_suspended, leave_without_state
from tasks.reporting import server, warnings
from tasks.reporting.labels import labelling
from tasks.stage import RESUMES
from tpu_engine.errors import PodtuneError, Stopped
from tpu_engine.storage.disk import naming_full_disk

P = ParamSpec("P")
R = TypeVar("R")
# Untyped in the schema, the UI's form shows a JSON box; for a dict that may be None it shows no field at all.
Overrides = Annotated[dict[str, Any] | None, WithJsonSchema({})]

# A flow leaves its result or its error here for its caller. A flow that a worker started has no caller.
_ending: ContextVar[Future[Any] | None] = ContextVar("ending", default=None)


def starting_from(source: str) -> dict[str, Any]:
    """Return the overrides that put a run's model in the place of a recipe's own."""
    unset = dict.fromkeys(("model.revision", "model.adapter", "model.adapter_revision"))
    return {"model.source": source, **unset, "model.config": {}, "model.from_scratch": False}


def free_workers(flow_run: FlowRun) -> None:
    """Free the workers that a flow run which was called off still holds."""
    for entry in index.entries():
        if entry.flow_run == str(flow_run.id) and lease.free_if_abandoned(entry.uri):
            index.discard(entry.uri)


def finish_cancelling(flow: Any, flow_run: FlowRun, state: State) -> None:
    """Free a cancelled flow's workers, and say what it has saved.

    The flow frees them itself, but is killed after 30 s. Prefect then runs this hook in a new process and sets it no
    limit, so it waits for a remote job's save, however long that takes.
    """
    free_workers(flow_run)
    show_cancelled(flow_run.id)


def _end_called_off(reason: CalledOff | Pause) -> State:
    """Free the workers of a flow that was called off, and return the state in which it ends.

    A run that is over already keeps its state, and any other becomes Cancelled. For a run that was suspended or
    deleted this does not return, since no state may be reported for it.
    """
    context = FlowRunContext.get()
    assert context and context.flow_run
    flow_run = context.flow_run
    free_workers(flow_run)  # No hook runs, and the flow's own release may have been cut.
    resource = {"prefect.resource.id": f"prefect.flow-run.{flow_run.id}"}
    emit_event(LEFT_EVENT, resource, related=tags_as_related_resources(flow_run.tags))
    if isinstance(reason, Pause) or reason.is_suspension:
        leave_suspended(reason.state)
    try:
        with get_client(sync_client=True) as client:
            flow_run = client.read_flow_run(flow_run.id)
    except ObjectNotFound:
        leave_without_state(str(reason))
    state = flow_run.state
    message = f"Stopped, since {reason}. {what_is_kept(flow_run)}"
    if state and state.is_final():
        return State(type=state.type, name=state.name, message=message, data=Stopped(message))
    return Cancelled(message=message, data=Stopped(message))


def _called_off(ending: Future[Any]) -> CalledOff | None:
    """Return the reason for which a flow was called off, or None if it was not."""
    error = ending.exception() if ending.done() else None
    return error if isinstance(error, CalledOff) else None


def _is_true_failure(error: BaseException, ending: Future[Any]) -> bool:
    """Tell whether an error from Prefect's engine means more than that the server has gone since the work ended."""
    if not ending.done() or error is ending.exception():
        return True
    return not server.is_silent() and server.flush()  # If the server is there, the error is its verdict.


class Pipeline(Flow[P, R]):
    """This flow's caller gets its result or its error even if the Prefect server has gone meanwhile."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """Run the flow. Its parameter is a recipe's name, which the UI's form can show; from Python, a dict will do."""
        if isinstance(arguments[0] if arguments else options.get("recipe"), Mapping):
            from flows.notebook import run_values

            return run_values(self._run, *arguments, **options)
        return self._run(*arguments, **options)

    def _run(self, *arguments: Any, **options: Any) -> Any:
        ending: Future[Any] = Future()
        token = _ending.set(ending)
        try:
            if not FlowRunContext.get() or server.flush():
                with watching():  # This watches the flow that calls this one, if there is one.
                    returned = super().__call__(*arguments, **options)
                if not _called_off(ending):
                    return returned
            else:  # There is no server to register a subflow with.
                self.fn(*arguments, **options)
        except (Abort, Exception) as error:
            if not _called_off(ending) and _is_true_failure(error, ending):
                raise
        finally:
            _ending.reset(token)
        if reason := _called_off(ending):
            if is_watched():  # The calling flow must stop too.
                raise reason
            raise Stopped(f"stopped, since {reason}. {RESUMES}")
        return ending.result()


def pipeline(name: str) -> Callable[[Callable[P, R]], Flow[P, R]]:
    """Make a function a flow.

    A crash frees nothing, on purpose: its retry finds the job still running, and `reap` comes if none does.
    """

    def decorate(function: Callable[P, R]) -> Flow[P, R]:
        @functools.wraps(function)
        def body(*arguments: P.args, **options: P.kwargs) -> Any:
            caller = _ending.get()
            ending = caller or Future()
            try:
                ending.set_result(_do_work(functools.partial(function, *arguments, **options)))
            except BaseException as error:
                ending.set_exception(error)
            if isinstance(reason := ending.exception(), CalledOff | Pause):
                return _end_called_off(reason)
            if caller and server.is_silent():
                leave_without_state("the Prefect server does not answer")
            if (failure := ending.exception()) and (state := failed_state(failure)):
                return state
            return completed_state(ending.result())

        return Pipeline(body, name=name, on_cancellation=[finish_cancelling])

    return decorate


def _do_work(work: Callable[[], Any]) -> Any:
    """Do a flow's work, show its verdict, wait until its reports are sent, and add the warnings to its result."""
    hide_known_tracebacks()
    with warnings.collecting() as found:
        try:
            with labelling(), naming_full_disk(""), watching():
                result = work()
            send_verdict_of(result)
        except PodtuneError as error:
            send_verdict_of(error)
            raise
        finally:
            server.flush()
    return result | {"warnings": found} if isinstance(result, dict) else result
