"""Cancelled, crashed and abandoned runs leave nothing."""

import time

import pytest

from tasks.dispatch.launch.gang import WAITING_FOR_SAVE
from tasks.dispatch.leases import lease
from tasks.dispatch.targets.cloud_tpu import api
from tests.standins.tpu_api import TPU
from tests.tiny import write_project
from tests.waiting import is_alive, kill_tree, wait_for
from tpu_engine.recipe.compute import Compute, Tpu
from tpu_engine.storage import store


def leases_known(deployed, gcs):
    return [v for v in deployed.api("POST", "/variables/filter", {}) if gcs in str(v["value"])]


@pytest.mark.full
@pytest.mark.long
def test_cancel_at_each_stage(deployed, start_worker, cluster, on_tpu, tpu_api, gcs_server, gcs, hub, tmp_path):
    """One run is cancelled again and again, each time held at a later stage by a write that the store keeps back."""
    tpu_api.host_count = 1
    worker = start_worker()
    recipe = write_project(tmp_path, store=gcs, compute=on_tpu, publish={"repo": "me/tiny"}, train={"steps": 2})

    def cancel_when(stage, is_reached):
        began = time.monotonic()
        run = deployed.start(recipe=str(recipe))
        wait_for(lambda: is_reached() or deployed.state(run) in ("FAILED", "COMPLETED"), 400, pause=0.5)
        assert is_reached(), deployed.logs(run)
        processes, logged = worker.children(), len(worker.log.read_text())
        deployed.api("POST", f"/flow_runs/{run}/set_state", {"state": {"type": "CANCELLING"}})
        cancelled = time.monotonic()
        if stage == "train":
            wait_for(lambda: WAITING_FOR_SAVE in worker.log.read_text()[logged:])
            gcs_server.mend()
        wait_for(lambda: not any(map(is_alive, processes)))
        tpu_api.zones["zone-a"] = "open"
        deployed.expect(run, "CANCELLED")
        wait_for(lambda: not worker.children())
        if stage == "train":
            wait_for(lambda: "Step 2 is saved" in deployed.logs(run), 60, pause=0.5)
        print(
            f"{stage}: reached in {cancelled - began:.0f} s, all gone {time.monotonic() - cancelled:.0f} s after Cancel"
        )
        assert not tpu_api.resources and not tpu_api.nodes and not cluster.processes(), stage
        assert not store.files(f"{gcs}/leases") and not leases_known(deployed, gcs), stage

    def cancel_at_write(stage, *paths):
        gcs_server.hold = lambda write: any(path in write for path in paths)
        cancel_when(stage, lambda: all(path in str(list(gcs_server.held.values())) for path in paths))
        gcs_server.mend()

    cancel_at_write("convert and prepare", "/converted/", "/prepared/")
    tpu_api.zones["zone-a"] = "slow"  # It cannot be deleted until Prefect has killed the flow, so the hook must do it.
    cancel_when("provisioning", lambda: "PROVISIONING" in str(tpu_api.resources))
    cancel_at_write("train", "/checkpoints/2/")
    cancel_at_write("export", "/model/")
    cancel_at_write("evaluate", "/stages/evaluate.json")
    hub.failing_commits = 1000
    cancel_when("publish", lambda: hub.failing_commits < 1000)
    assert not hub.repos["me/tiny"]["commits"]


@pytest.mark.full
def test_a_run_whose_worker_died_is_retried_a_few_times_and_then_reaped(deployed, start_worker, tpu_api, gcs, tmp_path):
    from prefect import get_client

    from flows import register

    tpu_api.zones["zone-a"] = "full"
    worker = start_worker()
    compute = {"target": "tpu", "tpu": TPU, "ssh": {"via": "gcloud"}}
    recipe = write_project(tmp_path, store=gcs, compute=compute, train={"batch_size": 16})
    queue = "/work_pools/podtune/queues/runs"
    with get_client(sync_client=True) as client:
        register.watch_heartbeats(client, 20)
        try:
            healthy, run = deployed.start("reap"), deployed.start(recipe=str(recipe))
            wait_for(lambda: deployed.state(run) != "SCHEDULED", pause=0.5)
            deployed.api("PATCH", queue, {"is_paused": True})  # On a busy machine, the 20 s may pass before the kill.
            deployed.expect(healthy, "COMPLETED")
            ended = time.monotonic()
            wait_for(lambda: tpu_api.resources)
            kill_tree(worker.process)
            wait_for(lambda: deployed.state(run) == "SCHEDULED", pause=0.5)
            time.sleep(max(ended + 30 - time.monotonic(), 0))  # Past the window of the run that ended well.
            assert deployed.state(healthy) == "COMPLETED"
        finally:
            deployed.api("PATCH", queue, {"is_paused": False})
            register.watch_heartbeats(client, register.SILENT_SECONDS)

    for retry in range(1, register.CRASH_RETRIES + 1):  # As workers would that all die.
        for state in ("PENDING", "RUNNING", "CRASHED"):
            answer = deployed.api("POST", f"/flow_runs/{run}/set_state", {"state": {"type": state}})
            assert answer["status"] == "ACCEPT", answer
        if retry < register.CRASH_RETRIES:
            wait_for(lambda: deployed.state(run) == "SCHEDULED", 60, pause=0.5)

    (entry,) = leases_known(deployed, gcs)
    uri = entry["value"]["uri"]
    store.write_json(uri, {**store.read_json(uri), "renewed": time.time() - 3600})
    assert tpu_api.resources
    start_worker()
    deployed.expect(deployed.start("reap"), "COMPLETED")
    assert not tpu_api.resources and not store.exists(uri) and not leases_known(deployed, gcs)
    assert deployed.state(run) == "CRASHED"


def test_reap_deletes_only_slices_of_ours_that_no_live_run_holds(prefect_server, tpu_api, tmp_path):
    from flows.reap import reap

    def create(name, zone="zone-a", purpose="run", age=None):
        uri = str(tmp_path / f"{name}.json")
        if age is not None:
            held = {"run_dir": str(tmp_path / name), "holder": "laptop:/lock", "renewed": time.time() - age}
            store.write_json(uri, {"format": lease.FORMAT, **held, "compute": Compute().model_dump()})
        node = {"labels": {api.LABEL: purpose} if purpose else {}, "metadata": {api.LEASE: uri}}
        api.create(Tpu.model_validate(TPU), zone, name, 60, public=True, **node)

    tpu_api.zones = {"zone-a": "full", "zone-b": "full"}
    create("live", age=0)
    create("awaiting-a-retry", age=600)
    create("from-pod-up", purpose="pod")
    create("foreign", purpose=None)
    create("dead", age=3600)
    create("forgotten", zone="zone-b")
    result = reap("p")
    assert [path.split("/")[-1] for path in result["freed"]] == ["dead", "forgotten"]
    assert result["warnings"] == [f"Deleting {path}, which no live run holds." for path in result["freed"]]
    assert [path.split("/")[-1] for path in tpu_api.resources] == ["live", "awaiting-a-retry", "from-pod-up", "foreign"]
