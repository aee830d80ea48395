"""A flow whose run is suspended, paused, ended or deleted on the server stops its job and frees what it holds."""

import threading
import time

import psutil
import pytest
from prefect import flow, get_client
from prefect.context import FlowRunContext
from prefect.exceptions import Pause
from prefect.flow_engine import run_flow
from prefect.states import Cancelling, Completed, Crashed, Failed, Paused, Pending, Suspended

from flows.pipeline import pipeline
from tasks.dispatch import lease
from tasks.dispatch.leases import locks
from tasks.stage import stage
from tests.tasks.dispatch import jobs
from tests.waiting import is_alive, wait_for
from tpu_engine.errors import Stopped


@pytest.fixture
def client(prefect_server, monkeypatch):
    monkeypatch.setattr("flows.calling_off.POLL_SECONDS", 0.1)
    with get_client(sync_client=True) as client:
        yield client


def deployed_run(client, deployed):
    """A run that can be suspended, as a worker would be given it."""
    deployment = client.create_deployment(client.create_flow(deployed), "by-hand")
    return client.create_flow_run_from_deployment(deployment, state=Pending())


def own_id():
    return FlowRunContext.get().flow_run.id


@pytest.mark.full
def test_suspend_and_then_cancel_saves_the_job_and_frees_its_run(client, tmp_path):
    job = jobs.make_job("waits", tmp_path / "run")
    deadline = threading.Timer(60, jobs.finish, [job])
    processes = []

    def suspend_and_cancel(event):
        if not processes and jobs.started(job):
            processes.extend(map(psutil.Process, jobs.started(job)))
            client.set_flow_run_state(run.id, Suspended())
            client.set_flow_run_state(run.id, Cancelling())
            deadline.start()

    @stage()
    def train():
        with lease(job.recipe, job.run_dir) as workers:
            workers.run(job, suspend_and_cancel)

    @pipeline("suspended")
    def suspended():
        train()

    run = deployed_run(client, suspended)
    with pytest.raises((Stopped, Pause)):
        run_flow(suspended, run)
    deadline.cancel()
    assert jobs.has_saved(job) and not any(map(is_alive, processes))
    locks.lock_folder(job.run_dir, None).close()
    assert client.read_flow_run(run.id).state.is_cancelled()


def test_a_suspended_run_stops_its_subflow_and_can_be_resumed(client):
    reached = []

    @pipeline("inner")
    def inner(number: int):
        reached.append(number)
        if reached == [0, 1]:
            client.set_flow_run_state(run.id, Suspended())
            time.sleep(20)
            reached.append("the end of the stage")
        return number

    @pipeline("outer")
    def outer():
        return [inner(number) for number in range(3)]

    run = deployed_run(client, outer)
    with pytest.raises(Pause):
        run_flow(outer, run)
    assert reached == [0, 1] and client.read_flow_run(run.id).state.name == "Suspended"
    events = {"filter": {"event": {"prefix": ["podtune."]}, "resource": {"id": [f"prefect.flow-run.{run.id}"]}}}
    wait_for(lambda: client.request("POST", "/events/filter", json=events).json()["events"], 60, pause=0.5)

    client.resume_flow_run(run.id)
    client.set_flow_run_state(run.id, Pending())
    assert run_flow(outer, client.read_flow_run(run.id)) == [0, 1, 2]


@pytest.mark.parametrize(
    ("state", "ends_as"),
    [(Paused, "Cancelled"), (Cancelling, "Cancelled"), (Failed, "Failed"), (Completed, "Completed"), (None, "deleted")],
)
def test_a_run_without_a_worker_stops_when_it_is_called_off(client, state, ends_as):
    ids = []

    @pipeline("called-off")
    def called_off():
        ids.append(own_id())
        client.set_flow_run_state(ids[0], state()) if state else client.delete_flow_run(ids[0])
        time.sleep(20)

    with pytest.raises(Stopped, match=f"{state.__name__ if state else ends_as} in Prefect"):
        called_off()
    assert not state or client.read_flow_run(ids[0]).state.name == ends_as


def test_a_users_own_flow_calls_off_its_subflow(client):
    @pipeline("called")
    def called(parent):
        client.set_flow_run_state(parent, Cancelling())
        time.sleep(20)

    @flow
    def mine():
        called(own_id())

    with pytest.raises(Stopped, match="Cancelling in Prefect"):
        mine()


def test_a_run_that_is_taken_for_crashed_goes_on(client):
    @pipeline("unheard")
    def unheard():
        client.set_flow_run_state(own_id(), Crashed())
        time.sleep(1)
        return "done"

    assert unheard() == "done"
