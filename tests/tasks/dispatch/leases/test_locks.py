"""Two machines on one store. Each thread is a machine, with a name and file locks of its own."""

import threading
import time

import pytest

from tasks.dispatch import lease, run_here
from tasks.dispatch.launch import children
from tasks.dispatch.leases import locks
from tasks.dispatch.leases.lease import DamagedLease, Lease, free_if_abandoned, is_held, record_uri
from tests.tasks.dispatch.jobs import make_job, run_job, said
from tests.waiting import wait_for
from tpu_engine.protocol.stages.convert import ConvertJob
from tpu_engine.storage import conditional, store


@pytest.fixture
def machines(monkeypatch, tmp_path):
    monkeypatch.setattr(locks, "lock_path", lambda folder: tmp_path / str(threading.get_ident()) / store.digest(folder))
    monkeypatch.setattr(locks, "POLL_SECONDS", 0.02)


def write_claim(folder, age):
    store.write_json(locks.claim_uri(folder), {"holder": "laptop:/lock", "renewed": time.time() - age})


@pytest.mark.parametrize("where", ["gcs", "tmp_path"])
def test_a_write_or_delete_of_an_older_generation_is_refused(request, where):
    uri = f"{request.getfixturevalue(where)}/a b/record"
    conditional.write(uri, b"first", conditional.ABSENT)
    first = conditional.read(uri)
    time.sleep(0.02)
    conditional.write(uri, b"second", first.generation)
    for generation in (conditional.ABSENT, first.generation):
        with pytest.raises(conditional.Conflict):
            conditional.write(uri, b"third", generation)
    with pytest.raises(conditional.Conflict):
        conditional.remove(uri, first.generation)
    second = conditional.read(uri)
    assert second.content == b"second"
    conditional.remove(uri, second.generation)
    conditional.remove(uri, second.generation)
    assert conditional.read(uri) == conditional.Version(None, conditional.ABSENT)


@pytest.mark.parametrize("stage", ["convert", "train"])
def test_machines_that_start_together_take_turns(machines, gcs, gcs_server, pool, monkeypatch, stage):
    turns = []

    def work(*arguments):
        turns.append("in")
        time.sleep(0.3)
        turns.append("out")

    monkeypatch.setattr(children.Children, "run", work)
    job = make_job("describe", f"{gcs}/run")
    conversion = ConvertJob(recipe=job.recipe, converted=job.run_dir)
    start = (lambda: run_here(conversion, print)) if stage == "convert" else (lambda: run_job(job))
    gcs_server.hold = lambda write: True  # Until both have seen that nobody has the folder.
    outcomes = [pool.submit(start), pool.submit(start)]
    wait_for(lambda: len(gcs_server.held) == 2 or turns)
    gcs_server.mend()
    for outcome in outcomes:
        outcome.result()
    assert turns == ["in", "out", "in", "out"]
    assert not store.files(gcs)


def test_a_live_claim_keeps_others_out_and_a_stale_or_damaged_one_is_taken_over(gcs):
    folder = f"{gcs}/run"
    write_claim(folder, age=5)
    with pytest.raises(BlockingIOError, match="laptop"), locks.exclusive(folder, None):
        pass
    write_claim(folder, age=locks.LIVE_SECONDS + 1)
    with locks.exclusive(folder, None):
        assert store.read_json(locks.claim_uri(folder))["holder"] == locks.holder_name(folder)
    store.write_bytes(locks.claim_uri(folder), b'{"hol')
    with locks.exclusive(folder, None):
        pass
    assert not store.files(gcs)


def test_a_claim_is_renewed_until_it_is_lost_and_then_left_to_its_new_holder(gcs, monkeypatch):
    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.02)
    folder, events, lost = f"{gcs}/run", [], threading.Event()
    with locks.exclusive(folder, events.append, lost.set):
        began = time.time()
        wait_for(lambda: store.read_json(locks.claim_uri(folder))["renewed"] > began)
        write_claim(folder, age=0)
        assert lost.wait(30)
    assert "on laptop has taken over" in said(events)
    assert store.read_json(locks.claim_uri(folder))["holder"] == "laptop:/lock"


def test_a_flow_on_another_machine_is_waited_for_by_its_claim_alone(machines, gcs, pool, monkeypatch):
    job, events = make_job("describe", f"{gcs}/run"), []
    monkeypatch.setattr(children.Children, "run", lambda *_: {"ran": True})
    held = Lease(job.recipe, job.run_dir)
    store.write_json(held.uri, {**held.record().model_dump(), "holder": "laptop:/lock"})
    write_claim(job.run_dir, age=0)
    outcome = pool.submit(run_job, job, events)
    wait_for(lambda: "Waiting for the podtune process on laptop" in said(events))
    store.remove(locks.claim_uri(job.run_dir))
    assert outcome.result(timeout=20) == {"ran": True} and not store.files(gcs)


def test_a_link_to_a_folder_gives_the_same_lock(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "run")
    with locks.exclusive(f"{tmp_path}/run", None), pytest.raises(BlockingIOError):
        locks.exclusive(f"{tmp_path}/link", None).__enter__()


@pytest.mark.parametrize(
    ("holder", "compute", "age", "held"),
    [
        ("laptop:/lock", {"target": "ssh", "hosts": ["a"]}, 5, True),
        (None, {}, 5, False),
        (None, {"target": "ssh", "hosts": ["a"]}, 200, True),
        (None, {"target": "ssh", "hosts": ["a"]}, 10**6, False),
    ],
)
def test_a_run_is_held_by_a_job_that_may_be_running(tmp_path, holder, compute, age, held):
    (tmp_path / "store").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "store")
    run_dir = f"{tmp_path}/link/run"
    record = {"run_dir": run_dir, "holder": holder or locks.holder_name(run_dir), "renewed": time.time() - age}
    store.write_json(record_uri(f"{tmp_path}/link", run_dir), {"format": 1, **record, "compute": compute})
    assert is_held(f"{tmp_path}/store", f"{tmp_path}/store/run") == held
    assert not is_held(f"{tmp_path}/store", f"{tmp_path}/store/other")


@pytest.mark.parametrize("has_work", [True, False])
def test_a_truncated_lease_is_named_protects_its_run_and_is_mended_by_it(tmp_path, monkeypatch, has_work):
    monkeypatch.setattr(children.Children, "run", lambda *_: {})
    job = make_job("describe", tmp_path / "run")
    uri = record_uri(job.recipe.store, job.run_dir)
    store.write_bytes(uri, b'{"format": 1, "run_')
    with pytest.raises(DamagedLease, match=uri):
        free_if_abandoned(uri)
    assert is_held(job.recipe.store, job.run_dir)
    with lease(job.recipe, job.run_dir) as workers:
        if has_work:
            workers.run(job, print)
    assert not store.exists(uri)
