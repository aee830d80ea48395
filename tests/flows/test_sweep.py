import re
import subprocess
import time
from contextlib import nullcontext
from pathlib import Path

import pytest

from flows.sweep import sweep
from tasks.dispatch import lease, lending
from tasks.dispatch.leases.lease import Lease, loan_uri, record_uri
from tasks.dispatch.targets.cloud_tpu.target import CloudTpuTarget
from tasks.grid import grid_points
from tasks.release import catalogue
from tasks.reporting import charts
from tests import tiny
from tests.command import command_line
from tests.inprocess import podtune_here
from tests.standins.tpu_api import TPU
from tests.tasks.dispatch.jobs import make_job
from tests.tasks.reporting.pages import curves_in, svg_of
from tests.waiting import kill_tree, wait_for
from tpu_engine.errors import BadInput
from tpu_engine.storage import runs, store


@pytest.mark.parametrize(
    ("vary", "cause"),
    [
        ({}, "say what to vary"),
        ({"seed": 1}, "needs a list"),
        ({"train.learning_rat": [1, 2]}, "did you mean"),
        ({"train.learning_rate": [0.1, "1e-1"]}, "twice"),
        ({"compute.tpu.type": ["v4-8"]}, "share compute"),
        ({"export.dtype": ["float32", "bfloat16"]}, "share export"),
        ({"seed": list(range(20)), "train.steps": list(range(1, 20))}, "more than 256"),
    ],
)
def test_a_grid_that_cannot_work(vary, cause):
    with pytest.raises(BadInput, match=cause):
        grid_points("quickstart", {}, vary)


@pytest.mark.parametrize("is_sweep", [False, True])
def test_whoever_takes_a_run_frees_the_dead_sweep_that_had_it(tpu_api, gcs, monkeypatch, is_sweep):
    monkeypatch.setattr(CloudTpuTarget, "launch", lambda target, job, held, on_event: target.acquire(on_event))
    job = make_job("describe", f"{gcs}/run", target="tpu", tpu=TPU, ssh={"via": "gcloud"})
    dead = Lease(job.recipe, f"{gcs}/sweeps/a")
    dead.target.acquire(print)
    store.write_json(dead.uri, dead.record().model_dump())
    store.write_bytes(loan_uri(record_uri(gcs, job.run_dir)), dead.uri.encode())
    with (
        lending(job.recipe, f"{gcs}/sweeps/b") if is_sweep else nullcontext(),
        lease(job.recipe, job.run_dir) as workers,
    ):
        workers.run(job, print)
        assert list(tpu_api.resources) == [tpu_api.created[1].name]
    assert not tpu_api.resources and not store.files(f"{gcs}/leases")


@pytest.mark.full
def test_a_failed_run_does_not_end_it_and_only_the_winner_is_published(tmp_path, quick_flows):
    recipe = str(tiny.write_project(tmp_path, gate={}, publish={"repo": "me/bot"}, train={"steps": 3}))
    vary = {"train.learning_rate": [1e-4, 1e30, 1e-2]}
    result = sweep(recipe, vary=vary)
    best, second, failed = result["runs"]
    assert [run["overrides"]["train.learning_rate"] for run in result["runs"]] == [1e-2, 1e-4, 1e30]
    assert result["best"] == best and best["score"] < second["score"] and failed["score"] is None
    assert "finite" in failed["error"] and any("1e+30 failed" in sentence for sentence in result["warnings"])
    weights = Path(best["run_dir"], "model/model.safetensors").read_bytes()
    assert quick_flows.repos["me/bot"]["files"]["model.safetensors"] == weights
    assert catalogue.StoredRun(second["run_dir"]).result()["status"] == "outranked"
    assert "<img" in Path(result["report"]).read_text()

    diverged = [row | {"loss": 1000.0 ** row["step"]} for row in runs.read_metrics(second["run_dir"])]
    tiny.write_rows(Path(second["run_dir"], "metrics.jsonl"), diverged)
    again = sweep(recipe, vary={"train.learning_rate": [1e-4, 1e-2]})
    (image,) = re.findall('<img [^>]* src="([^"]*)"', Path(again["report"]).read_text())
    heights = curves_in(image)[charts.COLOURS[0]]
    assert max(heights) - min(heights) == charts.HEIGHT - charts.TOP - charts.BOTTOM and "#2↑" in svg_of(image)
    assert again["runs"] == [best, second] and set(again["result"]["stages"].values()) == {"cached"}
    assert len(quick_flows.repos["me/bot"]["commits"]) == 1
    listed = podtune_here("runs", "list", "--store", tmp_path / "store", "--sort", "score")["runs"]
    assert [run["settings"] for run in listed] == [run["overrides"] for run in result["runs"]]
    assert [run["champion"] for run in listed] == [True, False, False]


@pytest.mark.full
@pytest.mark.long
def test_three_rates_share_one_slice_and_survive_a_kill(prefect_server, on_tpu, tpu_api, gcs, gcs_server, tmp_path):
    tpu_api.host_count = 1
    recipe = tiny.write_project(tmp_path, store=gcs, compute={**on_tpu, "price": 2}, train={"steps": 2})
    words = ("sweep", recipe, "--vary", "train.learning_rate=1e-4,1e-3,1e-2")
    first_run = []
    began = time.monotonic()

    def is_a_later_runs_checkpoint(write):
        if "/checkpoints/" not in write:
            return False
        first_run.append(write.partition("/checkpoints/")[0][-16:])
        return first_run[-1] != first_run[0]

    gcs_server.hold = is_a_later_runs_checkpoint
    with (tmp_path / "log").open("w") as log:
        flow = subprocess.Popen(command_line(*words), stdout=log, stderr=log)
    try:
        wait_for(lambda: gcs_server.held or flow.poll() is not None, 400, pause=0.2)
        assert flow.poll() is None, (tmp_path / "log").read_text()
    finally:
        kill_tree(flow)
    gcs_server.mend()
    result = podtune_here(*words)
    assert [run["overrides"]["train.learning_rate"] for run in result["runs"]] == [1e-2, 1e-3, 1e-4]
    assert len({run["run_dir"] for run in result["runs"]}) == 3
    said = (tmp_path / "log").read_text() + result["stderr"]
    assert said.count("convert: ") == 1 and said.count("Started train") == 3
    assert len(store.folders(f"{gcs}/converted")) == len(store.folders(f"{gcs}/prepared")) == 1
    assert len(tpu_api.created) == 1 and not tpu_api.resources and not store.files(f"{gcs}/leases")
    listed = podtune_here("runs", "list", "--store", gcs)["runs"]
    hours = [run["chip_hours"] for run in listed]
    assert min(hours) > 0 and sum(hours) < result["chip_hours"] < 16 * (time.monotonic() - began) / 3600
    assert all(each["dollars"] == pytest.approx(2 * each["chip_hours"]) for each in (result, result["result"], *listed))
