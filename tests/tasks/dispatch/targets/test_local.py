import json
import os
import signal
import subprocess
import threading
from unittest.mock import Mock

import psutil
import pytest

from tasks.dispatch import lease, run_here, stop_local_jobs
from tasks.dispatch.launch.gang import Gang
from tasks.dispatch.targets.local import LocalTarget
from tests.tasks.dispatch.jobs import (
    SCRIPTED,
    finish,
    has_saved,
    make_job,
    processes_of,
    run_job,
    said,
    started,
)
from tests.waiting import is_alive, wait_during, wait_for
from tpu_engine.errors import BadInput, HostFailure, PodtuneError, Stopped, StopReason
from tpu_engine.hardware import chips
from tpu_engine.protocol.events import (
    ErrorEvent,
    ExitEvent,
    JoinedEvent,
    OutputEvent,
    ResultEvent,
    StepEvent,
    emit,
    parse_event,
)
from tpu_engine.protocol.stages.evaluate import EvaluateJob
from tpu_engine.protocol.stages.export import ExportJob
from tpu_engine.recipe.credentials import redacted
from tpu_engine.worker import agent, mailbox, startup
from tpu_engine.worker.messages import TpuRequest

ANY_JOB = make_job("describe", "/store/run")


def test_processes_form_one_job_with_one_voice(tmp_path):
    events = []
    result = run_job(make_job("describe", tmp_path / "run", processes=2, devices_per_process=3), events)
    assert (result["devices"], result["ranks"]) == (6, [0, 1])
    assert [event.rank for event in events if event.event == "step"] == [0]
    for rank in (0, 1):
        assert OutputEvent(message=f"hello from {rank}", host=f"process {rank}") in events


@pytest.mark.full
def test_the_jobs_of_a_lease_share_their_processes_until_one_is_lost_or_the_lease_ends(tmp_path):
    job = make_job("names_its_process", tmp_path / "run", processes=2)
    with lease(job.recipe, job.run_dir) as workers:
        first = workers.run(job, print)
        assert workers.run(ExportJob.of(job), print) == first | {"stage": "export"}
        psutil.Process(first["pids"][1]).kill()
        wait_for(lambda: not psutil.pid_exists(first["pids"][1]))
        last = workers.run(EvaluateJob.of(job), print)
        assert last["stage"] == "evaluate" and not set(last["pids"]) & set(first["pids"])
    assert not any(map(psutil.pid_exists, first["pids"] + last["pids"]))


def test_a_process_that_gets_no_job_leaves_and_takes_none_after_that(tmp_path, monkeypatch):
    monkeypatch.setattr(mailbox, "WAIT_SECONDS", 0.05)
    monkeypatch.setattr(signal, "signal", Mock())
    box = mailbox.Mailbox(tmp_path / "job.json")
    box.open()
    assert box.deliver("first") and box.wait(threading.Event())
    box.open()
    assert not box.wait(threading.Event()) and not box.deliver("second")
    assert box.job_file.read_text() == "first"


def test_bad_input_on_one_rank_stops_all_and_is_final(tmp_path):
    with pytest.raises(BadInput, match=r"process 1: data\.train: no rows"):
        run_job(make_job("last_rank_refuses", tmp_path / "run", processes=2))


def test_an_unknown_error_may_be_retried(tmp_path):
    with pytest.raises(HostFailure, match="ConnectionError: the bucket is away"):
        run_job(make_job("crashes", tmp_path / "run"))


def test_out_of_memory_is_final_and_names_remedies(tmp_path):
    with pytest.raises(PodtuneError, match=r"out of memory\. Raise train\.accumulation"):
        run_job(make_job("exhausts_memory", tmp_path / "run"))


def test_a_failure_on_a_cloud_tpu_is_not_taken_for_a_lack_of_capacity():
    from tasks.dispatch.targets.cloud_tpu.api import NoCapacity

    events = [ErrorEvent(message="out of memory", exit_code=1), ExitEvent(code=1)]
    with pytest.raises(PodtuneError, match="out of memory") as failure:
        Gang([Mock(start=lambda report: [report(event) for event in events])]).run(ANY_JOB, print)
    assert not isinstance(failure.value, NoCapacity)


def test_asking_for_a_tpu_never_gives_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with pytest.raises(BadInput, match="asks for a TPU, and this machine has none"):
        run_job(make_job("describe", tmp_path / "run", platform="tpu"))


@pytest.mark.full
def test_sigterm_to_one_rank_saves_and_stops_all(tmp_path, pool):
    job = make_job("waits", tmp_path / "run", processes=2)
    outcome = pool.submit(run_job, job)
    processes_of(job, 2, outcome)[1].terminate()
    with pytest.raises(Stopped):
        outcome.result()
    assert has_saved(job)


@pytest.mark.full
@pytest.mark.parametrize(
    ("fault", "message"),
    [(signal.SIGKILL, "process 0 was killed"), (signal.SIGSTOP, "process 0 froze")],
)
def test_a_dead_or_frozen_rank_stops_the_rest(tmp_path, pool, fault, message):
    job = make_job("waits", tmp_path / "run", processes=2)
    outcome = pool.submit(run_job, job)
    processes = processes_of(job, 2, outcome)
    processes[0].send_signal(fault)
    with pytest.raises(HostFailure, match=message):
        outcome.result()
    assert not any(map(is_alive, processes))


def test_a_silent_job_is_given_up(tmp_path):
    with pytest.raises(HostFailure, match="max_silence"):
        run_job(make_job("waits", tmp_path / "run", max_silence=0.01))


@pytest.mark.full
def test_the_job_of_a_killed_flow_saves_and_leaves(tmp_path, orchestrator):
    job = make_job("waits", tmp_path / "run")
    flow = orchestrator(job)
    (first,) = processes_of(job, 1, flow)
    flow.kill()
    flow.wait()
    wait_for(lambda: not is_alive(first))
    assert has_saved(job)


@pytest.mark.full
def test_a_run_has_one_trainer_even_while_an_orphan_lingers_and_other_runs_do_not_wait(tmp_path, pool, orchestrator):
    job, events = make_job("waits", tmp_path / "run"), []
    flow = orchestrator(job)
    (first,) = processes_of(job, 1, flow)
    first.suspend()
    try:
        flow.kill()
        flow.wait()
        second = pool.submit(run_job, job, events)
        wait_during(second, lambda: "Waiting for another podtune process" in said(events))
        assert run_job(make_job("describe", tmp_path / "other"))["devices"] >= 1
        assert started(job) == [first.pid]
    finally:
        first.kill()
    finish(job)
    assert second.result()["pid"] != first.pid


@pytest.mark.full
def test_run_here_is_one_cpu_process_and_can_be_stopped_from_another_thread(tmp_path, pool, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", SCRIPTED)
    job = make_job("waits", tmp_path / "run", processes=2, platform="cpu")
    outcome = pool.submit(run_here, job, lambda event: None)
    processes_of(job, 1, outcome)
    stop_local_jobs()
    with pytest.raises(Stopped):
        outcome.result()
    assert len(started(job)) == 1


@pytest.mark.parametrize(
    ("compute", "accelerator"),
    [
        ({"platform": "tpu"}, "TPU"),
        ({"platform": "cuda"}, "GPU"),
        ({"platform": "cuda", "env": {"CUDA_VISIBLE_DEVICES": "1"}}, None),
        ({"platform": "cuda", "env": {"XLA_CLIENT_MEM_FRACTION": "0.4"}}, None),
        ({"platform": "cpu"}, None),
    ],
)
def test_a_run_waits_for_one_that_has_taken_the_whole_accelerator(tmp_path, monkeypatch, compute, accelerator):
    monkeypatch.setattr(os, "environ", {"PODTUNE_CACHE": str(tmp_path)})
    job = make_job("describe", tmp_path / "run", **compute)
    first, second = (LocalTarget(job.recipe.compute, name) for name in ("first", "second"))
    first.children = second.children = Mock()
    waits = []

    def end_the_first(event):
        waits.append(event.message)
        first.dismiss()

    first.launch(job, [], print)
    second.launch(job, [], end_the_first)
    second.dismiss()
    assert waits == ([f"Waiting for the podtune run that has this machine's {accelerator}"] if accelerator else [])


def test_a_locked_tpu_is_an_error_that_names_its_holder_who_can_be_evicted(tmp_path, monkeypatch):
    monkeypatch.setattr(chips, "HELD_FILES", (str(tmp_path / "libtpu_lockfile"),))
    monkeypatch.setattr(chips, "count", lambda: 4)
    monkeypatch.setenv("JAX_PLATFORMS", "")
    with open(chips.HELD_FILES[0], "w") as lock, subprocess.Popen(["sleep", "60"], stdout=lock) as holder:
        with pytest.raises(PodtuneError, match=rf"held by process {holder.pid} \(sleep\)"):
            startup.join(make_job("describe", tmp_path / "run"))
        agent.tpu(TpuRequest(evict=True))
        assert holder.wait() == -signal.SIGKILL


def test_the_result_of_another_flows_job_is_not_taken():
    results = [ResultEvent(stage=stage, result={"of": stage}) for stage in ("export", "train")]
    events = [JoinedEvent(leader=True, devices=1, platform="cpu"), *results]
    rank = Mock(start=lambda report: [report(event) for event in events])
    assert Gang([rank]).run(ANY_JOB, print) == {"of": "train"}


def test_a_time_limit_on_any_host_is_reported_as_one():
    def rank(reason):
        events = [ErrorEvent(message=f"Stopped by {reason}", exit_code=75, stop_reason=reason), ExitEvent(code=75)]
        return Mock(start=lambda report: [report(event) for event in events])

    with pytest.raises(Stopped, match="time limit") as stop:
        Gang([rank(StopReason.PEER), rank(StopReason.TIME_LIMIT)]).run(ANY_JOB, print)
    assert stop.value.reason is StopReason.TIME_LIMIT


def test_a_step_travels_as_the_line_that_users_parse(capsys):
    emit(StepEvent(steps=6, step=2, loss=float("inf"), mfu=None, eval={"loss": 1.5}))
    line = '{"event": "step", "steps": 6, "step": 2, "loss": Infinity, "mfu": null, "eval": {"loss": 1.5}}'
    assert capsys.readouterr().out == f"@podtune {line}\n"
    assert json.dumps(parse_event(f"@podtune {line}\n").model_dump()) == line
    assert parse_event("@podtune 7\n") == OutputEvent(message="@podtune 7")


def test_a_token_that_a_library_prints_is_not_passed_on(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_canary_canary")
    events, seen = [OutputEvent(message="Bearer hf_canary_canary"), ExitEvent(code=1)], []
    rank = Mock(start=lambda report: [report(event) for event in events])
    rank.name = "host0"
    with pytest.raises(HostFailure, match="Bearer <HF_TOKEN>"):
        Gang([rank]).run(ANY_JOB, seen.append)
    assert seen[0].message == "Bearer <HF_TOKEN>"


def test_each_line_of_a_listed_secret_is_masked(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "canary-one")
    monkeypatch.setenv("SIGNING_KEY", "canary-one-and-more\r\ncanary-two\n")
    text = "canary-one, canary-one-and-more, canary-two"
    assert redacted(text, ["DB_PASSWORD", "SIGNING_KEY"]) == "<DB_PASSWORD>, <SIGNING_KEY>, <SIGNING_KEY>"


def test_a_rehearsal_has_only_the_secrets_that_hosts_would_get(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "judge-canary")
    monkeypatch.setenv("DB_PASSWORD", "database-canary")
    job, events = (
        make_job("prints_its_secrets", tmp_path / "run", target="local", hosts="a", secrets="JUDGE_API_KEY"),
        [],
    )
    with pytest.raises(BadInput, match=r": None\n.* DB_PASSWORD only if it is listed in compute\.secrets"):
        run_job(job, events)
    assert OutputEvent(message="with <JUDGE_API_KEY>", host="process 0") in events
