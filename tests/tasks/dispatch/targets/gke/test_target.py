"""`compute.target: gke` against a real control plane, under the shipped RBAC. Only the node is stood in."""

import base64
import json
import signal
import subprocess
import time
from types import SimpleNamespace

import pytest

from tasks.dispatch import lease, lending
from tasks.dispatch.targets import target_for
from tasks.dispatch.targets.gke import client, manifests
from tasks.dispatch.targets.gke.disk import RESOURCE
from tests.command import command_line
from tests.engine import assert_same, tensors
from tests.inprocess import podtune_here
from tests.tasks.dispatch.jobs import age_heartbeats, has_saved, make_job, processes_of, run_job, said, with_data
from tests.tiny import write_project
from tests.waiting import is_alive, kill_tree, wait_during, wait_for
from tpu_engine.errors import BadInput, PodtuneError
from tpu_engine.recipe.compute import Compute
from tpu_engine.storage import runs, store

pytestmark = pytest.mark.full
CANARY = "hf_canary_for_pods"
JUDGE_CANARY = "judge_canary_for_pods"


@pytest.mark.long
def test_a_run_survives_an_eviction_and_a_killed_flow(prefect_server, gke, gcs, gcs_server, tmp_path):
    recipe = write_project(tmp_path, train={"steps": 9, "save_every": 3}, data={"eval": []})
    alone = podtune_here("run", recipe, settings={"compute.devices_per_process": 2})
    command = command_line("run", recipe, settings={"store": gcs, "compute": gke.compute()})
    log = tmp_path / "log"

    def start_flow():
        with log.open("a") as output:
            return subprocess.Popen(command, stdout=output, stderr=output)

    def until(condition):
        wait_for(lambda: condition() or flow.poll() is not None, 400, pause=0.2)
        assert flow.poll() is None, log.read_text()

    def hold_save(step):
        gcs_server.hold = lambda write: f"/checkpoints/{step}/" in write
        until(lambda: f"/checkpoints/{step}/" in str(list(gcs_server.held.values())))

    flow = start_flow()
    try:
        hold_save(3)
        (job,), (evicted, kept) = gke.list("jobs"), gke.list("pods")
        gke.evict(evicted)
        until(lambda: gke.kubelet.containers[evicted["metadata"]["name"]].told_to_stop)
        hold_save(9)
        until(lambda: "Stopped by" in log.read_text() and log.read_text().count("Started train") == 2)
        flow.kill()
        flow.wait()
        flow = start_flow()
        until(lambda: "Reattached" in log.read_text())
        assert [each["metadata"]["uid"] for each in gke.list("jobs")] == [job["metadata"]["uid"]]
        assert kept["metadata"]["name"] in gke.kubelet.containers
        gcs_server.mend()
        assert flow.wait(400) == 0, log.read_text()
    finally:
        kill_tree(flow)

    run_dir = alone["run_dir"].replace(str(tmp_path / "store"), gcs)
    losses, expected = ([row["loss"] for row in runs.read_metrics(folder)] for folder in (run_dir, alone["run_dir"]))
    assert len(losses) == 9 and losses == pytest.approx(expected, abs=1e-4)
    assert_same(tensors(alone["model_dir"]), tensors(f"{run_dir}/model"))
    assert log.read_text().count("Creating the Job") == 1 and "SuccessfulCreate" in log.read_text()
    assert gke.is_empty() and not store.files(f"{gcs}/leases") and store.files(f"{gcs}/compiled")


def test_tokens_are_in_the_secret_alone_and_a_failure_leaves_nothing(gke, gcs, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", CANARY)
    text = 'it\'s "a b" $(echo no) é'
    job, events = make_job(text, f"{gcs}/run", **gke.compute(), secrets=["JUDGE_API_KEY"]), []
    with pytest.raises(BadInput, match="JUDGE_API_KEY has no value"):
        run_job(job, events)
    assert "Creating the Job" not in said(events)
    monkeypatch.setenv("JUDGE_API_KEY", JUDGE_CANARY)
    with pytest.raises(BadInput, match="no rows"), lease(job.recipe, job.run_dir) as workers:
        result = workers.run(job, events.append)
        assert (result["ranks"], result["name"], result["token"]) == ([0, 1], text, store.digest(CANARY))
        (secret,), (service,) = gke.list("secrets"), gke.list("services")
        assert result["secrets"] == {"JUDGE_API_KEY": store.digest(JUDGE_CANARY)}
        held = {name: base64.b64decode(value).decode() for name, value in secret["data"].items()}
        assert held == {"HF_TOKEN": CANARY, "JUDGE_API_KEY": JUDGE_CANARY}
        elsewhere = json.dumps([gke.list("jobs", "pods", "services", "events"), secret["metadata"]])
        elsewhere += str([command for command, _ in gke.kubelet.execs]) + said(events)
        elsewhere += str([store.read_bytes(f"{gcs}/{name}") for name in store.files(gcs)])
        assert not [value for value in (*held.values(), *secret["data"].values()) if value in elsewhere]
        for pod in gke.list("pods"):  # So each has the name in the cluster that libtpu is given.
            assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
            assert pod["spec"]["subdomain"] == service["metadata"]["name"] and service["spec"]["clusterIP"] == "None"
        recipe = write_project(tmp_path, store=gcs, compute=gke.compute())
        assert [host["state"] for host in podtune_here("pod", "status", "--recipe", recipe)["hosts"]] == [
            "idle",
            "idle",
        ]
        workers.run(make_job("last_rank_refuses", job.run_dir, **gke.compute()), events.append)
    assert said(events).count("Creating the Job") == 1 and gke.is_empty()


def test_cancel_saves_and_leaves_nothing_after_a_dropped_connection(gke, gcs, orchestrator):
    job = make_job("waits", f"{gcs}/run", **gke.compute())
    flow = orchestrator(job)
    processes_of(job, 2, flow)
    wait_during(flow, lambda: sum("follow" in command[-1] for command, _ in gke.kubelet.execs) == 2)
    gke.kubelet.drop_connections()
    flow.send_signal(signal.SIGINT)
    flow.wait()
    assert has_saved(job) and gke.is_empty()


def test_kubernetes_deletes_it_all_when_the_flow_is_gone_for_good(gke, gcs, orchestrator):
    """The time limits are too long to pass by themselves. The test makes them pass, the job's and then the Job's."""

    def deadline():
        return gke.list("jobs")[0]["spec"]["activeDeadlineSeconds"]

    began = time.time()
    job = make_job("waits", f"{gcs}/run", **gke.compute(orphan_timeout=300))
    flow = orchestrator(job)
    processes = processes_of(job, 2, flow)
    first = deadline()
    wait_during(flow, lambda: deadline() > first, pause=0.5)
    flow.kill()
    flow.wait()
    assert 600 < deadline() <= 600 + time.time() - began + 2

    wait_for(lambda: age_heartbeats(gke.kubelet.folder, 300) or not any(map(is_alive, processes)), pause=0.5)
    assert has_saved(job) and len(gke.list("jobs", "services", "secrets", "pods")) == 5
    change = {"spec": {"activeDeadlineSeconds": deadline() - 600}}
    gke.plane.request("PATCH", gke.path(f"jobs/{gke.list('jobs')[0]['metadata']['name']}"), change)
    wait_for(gke.is_empty, pause=1)


def end_the_wait_once(monkeypatch, condition):
    """The target's clock stands still, and jumps by an hour in the first pause at whose end the condition holds."""
    now = 0

    def sleep(seconds):
        nonlocal now
        time.sleep(seconds)
        now = 3600 if now or condition() else 0

    clock = SimpleNamespace(time=time.time, monotonic=lambda: now, sleep=sleep)
    monkeypatch.setattr("tasks.dispatch.targets.gke.target.time", clock)


def test_a_slice_that_no_node_matches_is_given_up_with_the_schedulers_words(gke, gcs, monkeypatch):
    end_the_wait_once(monkeypatch, lambda: "didn't match" in str(gke.list("pods")))
    with pytest.raises(PodtuneError, match=r"no spot v6e-16 in 4 s(?s:.*)didn't match Pod's node"):
        run_job(make_job("describe", f"{gcs}/run", **gke.compute(tpu={"type": "v6e-16", "wait": 4})))
    assert gke.is_empty()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"gke": {"image": "absent"}}, r"absent cannot be pulled: .*not found\nCheck compute.gke.image"),
        ({"gke": {"image": "private"}}, "private cannot be pulled: .*403 Forbidden"),
        ({"gke": {"image": "distroless"}}, "distroless cannot start: .*\nIt needs sh"),
        ({"gke": {"service_account": "nobody"}}, '"nobody" not found\nApply deployments/gke/rbac.yaml'),
        ({"gke": {"namespace": "default"}}, "default, rights: your account may not create jobs, get jobs"),
        ({"gke": {"context": "other"}}, "has no context other. Run `gcloud container clusters get-cred"),
        ({"gke": {"labels": {"team": "a b"}}}, 'the cluster refuses: .*Invalid value: "a b"'),
    ],
)
def test_pods_that_cannot_run_name_their_cause(gke, gcs, monkeypatch, changes, cause):
    monkeypatch.setattr("tasks.dispatch.targets.gke.target.STUCK_SECONDS", 0.5)
    with pytest.raises(BadInput, match=cause):
        run_job(make_job("describe", f"{gcs}/run", **gke.compute(**changes)))
    assert gke.is_empty()


def test_a_quota_is_a_warning_at_once_and_the_cause_in_the_end(gke, gcs, pool, monkeypatch):
    gke.create({"kind": "ResourceQuota", "metadata": {"name": "q"}, "spec": {"hard": {"requests.google.com/tpu": "4"}}})
    wait_for(lambda: gke.list("resourcequotas")[0]["status"].get("used"))
    compute = gke.compute(tpu={"type": "v5p-16", "wait": 8, "capacity": "on-demand"})
    events = []
    end_the_wait_once(monkeypatch, lambda: "ResourceQuota" in said(events) and "TPU quota" in said(events))
    outcome = pool.submit(run_job, make_job("describe", f"{gcs}/run", **compute), events)
    (pod,) = wait_during(outcome, lambda: gke.list("pods"))
    gke.kubelet.tell(
        pod, "Warning", "FailedScaleUp", "Node scale up associated with this pod failed: GCE quota exceeded."
    )
    with pytest.raises(PodtuneError, match="exceeded quota: q") as refusal:
        outcome.result()
    warnings = "".join(event.message for event in events if event.level == "warning")
    for remedy in ("Raise the namespace's ResourceQuota", "Compute Engine's TPU quota"):
        assert remedy in warnings and remedy in str(refusal.value)
    assert gke.is_empty()


@pytest.mark.parametrize("capacity", ["spot", "on-demand", "reserved", "flex-start"])
def test_the_api_server_takes_each_capacitys_job(gke, capacity):
    tpu = {"type": "tpu7x-16", "capacity": capacity, "reservation": "r" if capacity == "reserved" else None}
    compute = Compute(target="gke", tpu=tpu, gke={"requests": {"memory": "1Gi"}})
    manifest = manifests.job(compute, "job", disk_gib=12)
    answer = gke.plane.request("POST", gke.path("jobs") + "?dryRun=All&fieldValidation=Strict", manifest)
    assert answer["spec"]["completions"] == 2


def test_a_pod_on_a_lost_node_is_no_host_and_a_deleted_job_is_made_again(gke):
    target = target_for(Compute(**gke.compute()), "gs://bucket/lease")
    first = target.acquire(print)
    silent = {"status": {"conditions": [{"type": "Ready", "status": "False"}]}}
    gke.plane.request("PATCH", gke.path(f"pods/{first[0].before[-2]}/status"), silent)
    assert target.find() == first[1:]
    gke.plane.request("DELETE", gke.path(f"jobs/{target.slice_name}?propagationPolicy=Foreground"))
    assert not set(target.acquire(print)) & set(first)
    assert len(gke.list("jobs", "services", "secrets")) == 3


def test_pods_get_room_for_the_data_and_one_that_fills_its_disk_is_not_tried_again(gke, gcs, tmp_path):
    job = make_job("waits", f"{gcs}/run", **gke.compute())

    def pods_for(gib):
        """A sweep's next run brings this much data."""
        with lease(job.recipe, job.run_dir, [with_data(job, tmp_path / str(gib), gib)]):
            lender.target.acquire(print)
        return gke.list("pods")

    def disks(pods):
        return {pod["metadata"]["uid"]: pod["spec"]["containers"][0]["resources"]["requests"][RESOURCE] for pod in pods}

    with lending(job.recipe, f"{gcs}/sweep") as lender:
        first = disks(pods_for(3))
        assert list(first.values()) == ["9Gi"] * 2 and disks(pods_for(4)) == first
        pods = pods_for(5)
        assert list(disks(pods).values()) == ["18Gi"] * 2

        message = "Pod ephemeral local storage usage exceeds the total limit of containers 18Gi. "
        evicted = {"status": {"reason": "Evicted", "message": message}}
        gke.plane.request("PATCH", gke.path(f"pods/{pods[0]['metadata']['name']}/status"), evicted)
        with pytest.raises(BadInput, match=r"(?s)filled its disk.*18Gi.*compute\.gke\.requests"):
            lender.target.acquire(print)


def test_a_flow_in_the_cluster_signs_in_as_its_pod(gke, tmp_path, monkeypatch):
    from kubernetes.config import incluster_config

    (tmp_path / "token").write_text(gke.token("podtune"))
    (tmp_path / "namespace").write_text(gke.namespace)
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(gke.plane.certificate))
    monkeypatch.setattr(client, "OWN_NAMESPACE", tmp_path / "namespace")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", gke.plane.url.rpartition(":")[2])
    target = target_for(Compute(**gke.compute()))
    assert (target.compute.gke.context, target.compute.gke.namespace) == ("in-cluster", gke.namespace)
    assert [finding.ok for finding in target.examine(None)] == [True]
    (tmp_path / "token").write_text("expired")
    (finding,) = target_for(target.compute).examine(None)
    assert not finding.ok and "does not accept your login" in finding.detail
