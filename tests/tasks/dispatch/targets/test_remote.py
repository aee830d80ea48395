"""Scripted jobs on real sshd hosts."""

import os
import signal
import sys

import pytest

from tasks.dispatch import lease
from tasks.dispatch.launch import follow
from tasks.dispatch.launch.agents import Agent
from tasks.dispatch.leases.lease import record_uri
from tasks.dispatch.targets import target_for
from tasks.dispatch.targets.cloud_tpu import api
from tasks.dispatch.targets.cloud_tpu.target import CloudTpuTarget
from tests.standins import gcloud
from tests.standins.tpu_api import TPU
from tests.tasks.dispatch.jobs import (
    SCRIPTED,
    age_heartbeats,
    finish,
    has_saved,
    make_job,
    processes_of,
    run_job,
    said,
    started,
)
from tests.waiting import is_alive, wait_during, wait_for
from tpu_engine.errors import BadInput, PodtuneError, Stopped
from tpu_engine.protocol.events import OutputEvent
from tpu_engine.protocol.stages.evaluate import EvaluateJob
from tpu_engine.protocol.stages.export import ExportJob
from tpu_engine.recipe.compute import Compute
from tpu_engine.storage import conditional, store

pytestmark = pytest.mark.full


def assert_nothing_left(job, cluster):
    wait_for(lambda: not cluster.processes(), 60)
    assert not [name for name in store.files(f"{job.recipe.store}/leases") if name.endswith(".json")]


def kill(flow):
    flow.kill()
    flow.wait()


def test_two_hosts_form_one_job_and_text_stays_text(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_canary_for_hosts")
    text = 'it\'s "a b" $(echo no) `echo no`; é'
    monkeypatch.setenv("JUDGE_API_KEY", secret := f"canary\n{text}")
    (python := tmp_path / text / "python").parent.mkdir()
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    compute = cluster.compute(python=str(python), secrets=["JUDGE_API_KEY"])
    job, events = make_job(text, tmp_path / text / "run", **compute), []
    result = run_job(job, events)
    assert result == {
        "devices": 2,
        "ranks": [0, 1],
        "name": job.recipe.name,
        "run_dir": job.run_dir,
        "token": store.digest("hf_canary_for_hosts"),
        "secrets": {"JUDGE_API_KEY": store.digest(secret)},
    }
    assert OutputEvent(message="hello from 1", host="host1") in events
    assert_nothing_left(job, cluster)


def test_a_dropped_connection_loses_no_line_and_no_job(cluster, tmp_path, pool, monkeypatch):
    monkeypatch.setattr(follow, "RECONNECT_PAUSES", (0, 0.2))
    job, events = make_job("waits", tmp_path / "run", **cluster.compute()), []
    outcome = pool.submit(run_job, job, events)
    first = processes_of(job, 2, outcome)[0]
    for drops in (1, 2):
        count = len(events)
        wait_during(outcome, lambda count=count: len(events) > count + 3)
        for host in cluster.hosts:
            host.drop_connections()
        wait_during(outcome, lambda drops=drops: said(events).count("host0: the connection dropped") == drops)

    host = cluster.hosts[1]
    host.admit("")
    host.drop_connections()
    wait_during(outcome, lambda: (host.folder / "sshd.log").read_text().count("authenticating user") >= 5)
    host.admit(cluster.key.with_suffix(".pub").read_text())
    wait_during(outcome, lambda: "host1: reached again" in said(events))
    finish(job)
    assert outcome.result()["pid"] == first.pid
    assert [e.step for e in events if e.event == "step"] == list(range(1, outcome.result()["steps"] + 1))


def test_the_jobs_of_a_lease_share_their_processes_until_a_host_is_lost(cluster, on_tpu, tpu_api, gcs):
    job = make_job("names_its_process", f"{gcs}/run", **on_tpu)
    with lease(job.recipe, job.run_dir) as workers:
        first = workers.run(job, print)
        assert workers.run(ExportJob.of(job), print) == first | {"stage": "export"}
        tpu_api.host_count = 1
        tpu_api.preempt()
        last = workers.run(EvaluateJob.of(job), print)
        assert last["stage"] == "evaluate" and not set(last["pids"]) & set(first["pids"])
    assert not tpu_api.resources
    assert_nothing_left(job, cluster)


def test_a_restarted_orchestrator_reattaches_to_a_later_job_of_its_processes(
    cluster, on_tpu, tpu_api, gcs, pool, orchestrator
):
    job, events = make_job("waits", f"{gcs}/run", **on_tpu), []
    flow = orchestrator(make_job("describe", job.run_dir, **on_tpu), job)
    first = processes_of(job, 2, flow)[0]
    kill(flow)
    outcome = pool.submit(run_job, job, events)
    wait_during(outcome, lambda: "Reattached" in said(events))
    finish(job)
    assert outcome.result()["pid"] == first.pid
    assert len(tpu_api.created) == 1 and not tpu_api.resources
    assert_nothing_left(job, cluster)


def test_a_flow_with_nothing_to_do_frees_what_a_dead_one_left_but_not_what_a_live_one_has(
    cluster, on_tpu, tpu_api, gcs, orchestrator
):
    job = make_job("waits", f"{gcs}/run", **on_tpu)
    flow = orchestrator(job)
    processes_of(job, 2, flow)
    with lease(job.recipe, job.run_dir):
        pass
    assert len(cluster.jobs()) == 2
    kill(flow)
    with lease(job.recipe, job.run_dir):
        pass
    assert not tpu_api.resources
    assert_nothing_left(job, cluster)


def test_moving_a_run_to_another_target_first_saves_and_stops_its_old_job(cluster, tmp_path, pool, orchestrator):
    job = make_job("waits", tmp_path / "run", **cluster.compute(1))
    flow = orchestrator(job)
    (first,) = processes_of(job, 1, flow)
    kill(flow)
    outcome = pool.submit(run_job, make_job("waits", tmp_path / "run"))
    wait_during(outcome, lambda: len(started(job)) == 2)
    assert not is_alive(first) and has_saved(job)
    finish(job)
    assert outcome.result()["pid"] != first.pid


def test_with_the_flow_gone_for_good_the_hosts_save_and_delete_their_slice(
    cluster, on_tpu, tpu_api, gcs, tmp_path, orchestrator
):
    """The time limit is too long to pass by itself. The test makes it pass, for the slice and then for the job."""
    tpu_api.networks = ["10.9.0."]
    env = {"PYTHONPATH": SCRIPTED.partition(":")[0], "PODTUNE_CACHE": str(tmp_path / "large-disk")}
    job = make_job("waits", f"{gcs}/run", **on_tpu, orphan_timeout=200, env=env)
    flow = orchestrator(job)
    processes_of(job, 2, flow)
    assert (cluster.hosts[0].folder / "sys/kernel/mm/transparent_hugepage/enabled").read_text() == "always\n"
    kill(flow)
    tpu_api.login_has_expired = True
    record = store.read_json(uri := record_uri(gcs, job.run_dir))
    record["compute"]["orphan_timeout"] = 2
    store.write_json(uri, record)
    wait_for(lambda: age_heartbeats(cluster.config.parent, 200) or not tpu_api.nodes, pause=0.5)
    tpu_api.login_has_expired = False
    wait_for(lambda: not api.get(tpu_api.created[0].name))
    assert has_saved(job) and not tpu_api.resources


def test_a_slice_that_comes_after_its_flow_has_gone_deletes_itself(on_tpu, tpu_api, gcs, orchestrator):
    tpu_api.zones["zone-a"] = "slow"
    flow = orchestrator(make_job("waits", f"{gcs}/run", **on_tpu, orphan_timeout=2))
    (path,) = wait_during(flow, lambda: list(tpu_api.resources))
    kill(flow)
    tpu_api.zones["zone-a"] = "open"
    wait_for(lambda: not api.get(path), pause=0.2)
    assert not tpu_api.nodes


def test_hosts_that_keep_us_out_are_given_up_with_the_cause(on_tpu, tpu_api, gcs, tmp_path, monkeypatch):
    monkeypatch.setattr(CloudTpuTarget, "boot_seconds", 0.5)
    monkeypatch.setenv("PATH", f"{gcloud.install(tmp_path / 'bin')}:{os.environ['PATH']}")
    tpu_api.os_login, tpu_api.host_count = True, 1
    for via in ("direct", "gcloud"):
        compute = on_tpu | {"ssh": on_tpu["ssh"] | {"via": via}}
        with pytest.raises(BadInput, match=r"Permission denied(?s:.*)under OS Login"):
            run_job(make_job("describe", f"{gcs}/run", **compute))
    assert len(tpu_api.created) == 2 and not tpu_api.resources


def test_a_host_that_gcloud_cannot_reach_is_lost_however_long_gcloud_tries(cluster, tpu_api, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{gcloud.install(tmp_path / 'bin')}:{os.environ['PATH']}")
    monkeypatch.setenv("GCLOUD_STANDIN_PAUSE", "0.2")
    monkeypatch.setattr(follow, "QUIET_SECONDS", 0.1)
    tpu_api.hosts = cluster.hosts
    tpu_api.add_node("projects/p/locations/zone-a/nodes/mine")
    compute = cluster.compute(0, tpu={**TPU, "name": "mine"}, ssh={**cluster.access()["ssh"], "via": "gcloud"})
    host = target_for(Compute(**compute)).find()[0]
    cluster.hosts[0].power_off()
    *_, ending = follow.RemoteRank(Agent(host, "python"), "attempt", patience=1).events()
    assert ending.code is None and "ERROR: (gcloud." in ending.message


def test_other_runs_queue_for_the_hosts(cluster, tmp_path, pool):
    first, second = (make_job("waits", tmp_path / name, **cluster.compute(n)) for name, n in (("a", 1), ("b", 2)))
    outcomes, events = [pool.submit(run_job, first)], []
    processes_of(first, 1, outcomes[0])
    outcomes.append(pool.submit(run_job, second, events))
    wait_during(outcomes[1], lambda: f"busy with {first.id}" in said(events))
    assert len(cluster.jobs()) == 1
    finish(second)
    finish(first)
    assert all(outcome.result()["steps"] for outcome in outcomes)


def test_sigterm_on_hosts_that_cannot_be_replaced_saves_and_stops(cluster, tmp_path, pool):
    job = make_job("waits", tmp_path / "run", **cluster.compute())
    outcome = pool.submit(run_job, job)
    processes_of(job, 2, outcome)[1].terminate()
    with pytest.raises(Stopped):
        outcome.result()
    assert has_saved(job)
    assert_nothing_left(job, cluster)


def test_a_host_that_freezes_whole_is_noticed_by_its_peer(cluster, tmp_path, pool):
    job = make_job("waits", tmp_path / "run", **cluster.compute())
    outcome = pool.submit(run_job, job)
    peer = processes_of(job, 2, outcome)[1]
    for process in (frozen := cluster.hosts[0].processes()):
        process.suspend()
    wait_for(lambda: not is_alive(peer), 90)
    for process in filter(is_alive, frozen):
        process.kill()
    finish(job)
    assert outcome.result() and len(started(job)) == 4


def test_bad_input_is_not_tried_again_and_other_failures_only_so_often(cluster, on_tpu, tpu_api, gcs):
    events = []
    with pytest.raises(BadInput, match="no rows"):
        run_job(make_job("last_rank_refuses", f"{gcs}/run", **on_tpu), events)
    assert said(events).count("Started") == 1 and not tpu_api.resources
    tpu_api.host_count, events = 1, []
    with pytest.raises(PodtuneError, match=r"2 tries in a row.*the bucket is away"):
        run_job(make_job("crashes", f"{gcs}/run", **on_tpu, restarts=1), events)
    assert said(events).count("Started") == 2 and not tpu_api.resources


def test_a_time_limit_on_a_slice_is_no_preemption(cluster, on_tpu, tpu_api, gcs):
    tpu_api.host_count, events = 1, []
    with pytest.raises(Stopped, match="in words of its own"):
        run_job(make_job("runs_out_of_time", f"{gcs}/run", **on_tpu), events)
    assert said(events).count("Started") == 1 and not tpu_api.resources


def test_restarts_that_get_further_are_not_counted_and_share_one_time_limit(cluster, tmp_path):
    job = make_job("gets_further", tmp_path / "run", **cluster.compute(1, restarts=1))
    train = job.recipe.train.model_copy(update={"time_limit": 1000})
    job = job.model_copy(update={"recipe": job.recipe.model_copy(update={"train": train})})
    assert run_job(job) == {"tries": 3}
    first, second, third = (store.read_json(f"{job.run_dir}/tries/{number}") for number in range(3))
    assert first < 1 < second < third


def test_a_second_ctrl_c_cuts_the_save_short_and_frees_the_slice(
    cluster, on_tpu, tpu_api, gcs, gcs_server, orchestrator
):
    job = make_job("waits", f"{gcs}/run", **on_tpu)
    flow = orchestrator(job)
    processes_of(job, 2, flow)
    gcs_server.hold = lambda write: "/checkpoints/" in write
    flow.send_signal(signal.SIGINT)
    wait_during(flow, lambda: gcs_server.held)
    assert flow.poll() is None and tpu_api.resources
    flow.send_signal(signal.SIGINT)
    flow.wait()
    assert not tpu_api.resources
    assert_nothing_left(job, cluster)


def test_an_unknown_host_key_and_an_unshared_store_are_bad_input(cluster, tmp_path, gcs_server, monkeypatch):
    job = make_job("describe", tmp_path / "run", **cluster.compute(1))
    with monkeypatch.context() as patch, pytest.raises(BadInput, match="store: host0 cannot read"):
        patch.setattr(conditional, "write", lambda *_: None)  # As if written to a disk that the host lacks.
        run_job(job)
    (cluster.config.parent / "known_hosts").write_text("")
    with pytest.raises(BadInput, match="check and record the host's key"):
        run_job(job)


@pytest.mark.parametrize("via", ["gcloud", "iap"])
def test_an_existing_tpu_is_reached_through_gcloud_and_left_standing(cluster, tpu_api, tmp_path, monkeypatch, via):
    monkeypatch.setenv("PATH", f"{gcloud.install(tmp_path / 'bin')}:{os.environ['PATH']}")
    tpu_api.hosts = cluster.hosts
    tpu_api.add_node(name := "projects/p/locations/zone-b/nodes/mine")
    if via == "iap":
        for endpoint in tpu_api.nodes[name].network_endpoints:
            endpoint.access_config.external_ip = ""
    compute = cluster.compute(0, tpu={**TPU, "name": "mine"}, ssh={**cluster.access()["ssh"], "via": via})
    assert run_job(make_job("describe", tmp_path / "run", **compute))["ranks"] == [0, 1]
    assert all(list(host.home.rglob("job.json")) for host in cluster.hosts)
    assert tpu_api.nodes
