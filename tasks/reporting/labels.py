"""A flow run's name, tags and labels tell Prefect's list of runs what it trains and how it ended."""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext

from tasks.reporting import server

RUN_FOLDER_LABEL = "podtune.run-folder"
VERDICT_TAG = "verdict:"
BEFORE_VERDICT = " · "

_open_flow_runs: ContextVar[tuple[UUID, ...]] = ContextVar("open_flow_runs", default=())  # The outermost comes first.


@contextlib.contextmanager
def labelling() -> Iterator[None]:
    """Label the current flow run during the block. The verdict of an earlier try is taken away."""
    run = _current_flow_run()
    if run and _has_verdict(run):
        send_verdict("")
    outer = _open_flow_runs.get()
    token = _open_flow_runs.set((*outer, run.id) if run else outer)
    try:
        yield
    finally:
        _open_flow_runs.reset(token)


def label_flow_run(name: str, tags: list[str]) -> None:
    """Put a name before the one that the flow run has, which keeps it apart from others, and add tags."""
    run = _current_flow_run()
    if not run or run.name.startswith(f"{name} ("):  # A retry finds it labelled.
        return

    def update() -> None:
        with get_client(sync_client=True) as client:
            client.update_flow_run(run.id, name=f"{name} ({run.name})", tags=sorted({*run.tags, *tags}))

    server.send(update)


def send_verdict(verdict: str, detail: str = "") -> None:
    """Show the current flow run's verdict, in the background."""
    if run := _current_flow_run():
        server.send(functools.partial(show_verdict, run.id, verdict, detail))


def show_verdict(run_id: UUID, verdict: str, detail: str = "") -> None:
    """Put a verdict and its detail after a flow run's name, and the verdict in a tag, in place of any other."""
    with get_client(sync_client=True) as client:
        run = client.read_flow_run(run_id)
        name = run.name.rsplit(BEFORE_VERDICT, 1)[0] if _has_verdict(run) else run.name
        tags = [tag for tag in run.tags if not tag.startswith(VERDICT_TAG)]
        if verdict:
            name += BEFORE_VERDICT + ", ".join(filter(None, [verdict, detail]))
            tags.append(VERDICT_TAG + verdict)
        client.update_flow_run(run_id, name=name, tags=tags)


def note_run_folder(folder: str) -> None:
    """Label the open flow runs with the run that they train, for the hook that runs if one is cancelled."""

    def update() -> None:
        with get_client(sync_client=True) as client:
            for run_id in _open_flow_runs.get():
                client.update_flow_run_labels(run_id, {RUN_FOLDER_LABEL: folder})

    server.send(update)


def run_folder_of(run: FlowRun) -> str:
    """Return the folder of the run that a flow run trained last, or an empty string if it trained none."""
    return str((run.labels or {}).get(RUN_FOLDER_LABEL, ""))


def _has_verdict(run: FlowRun) -> bool:
    return any(tag.startswith(VERDICT_TAG) for tag in run.tags)


def _current_flow_run() -> FlowRun | None:
    context = FlowRunContext.get()
    return context.flow_run if context else None
