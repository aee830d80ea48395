"""The chip-hours of a run are those for which it held hosts, in all its flows."""

import time
from types import SimpleNamespace

import pytest

from tasks.dispatch import lease, lending
from tasks.dispatch.launch.children import Children
from tasks.dispatch.leases import usage
from tasks.dispatch.leases.lease import Lease, free_if_abandoned
from tasks.dispatch.targets.cloud_tpu.target import CloudTpuTarget
from tasks.reporting import warnings
from tasks.reporting.cost import cost_in_words, total_cost
from tests.standins.tpu_api import TPU
from tests.tasks.dispatch.jobs import make_job, run_job
from tpu_engine.errors import HostFailure
from tpu_engine.recipe.compute import Tpu
from tpu_engine.storage import store

HOUR = 3600


@pytest.fixture
def clock(monkeypatch):
    """The meter's time, which passes only when a test says so."""
    clock = SimpleNamespace(now=time.time())
    monkeypatch.setattr(usage, "time", SimpleNamespace(time=lambda: clock.now))
    return clock


@pytest.fixture
def tries(clock, tpu_api, monkeypatch):
    """A slice of 16 chips queues for a day. Each try of a job takes an hour, and ends with the next of this list."""
    endings = []

    def acquire(target, on_event):
        clock.now += 24 * HOUR
        return []

    def work(gang, job, on_event, furthest):
        clock.now += HOUR
        if endings:
            raise endings.pop(0)
        return {}

    monkeypatch.setattr(CloudTpuTarget, "acquire", acquire)
    monkeypatch.setattr(CloudTpuTarget, "_attach_or_start", lambda *_: [])
    monkeypatch.setattr("tasks.dispatch.launch.gang.Gang.run", work)
    monkeypatch.setattr("tasks.dispatch.targets.remote.time.sleep", lambda seconds: None)
    return endings


def slice_job(run_dir, **compute):
    return make_job("describe", run_dir, target="tpu", tpu=TPU, ssh={"via": "gcloud"}, **compute)


def test_hours_add_up_through_a_preemption_and_a_later_flow_each_at_its_price(tries, gcs):
    tries.append(HostFailure("preempted"))
    run_job(slice_job(f"{gcs}/run"))
    assert usage.stored_cost(f"{gcs}/run", None) == {"chip_hours": pytest.approx(32)}
    run_job(slice_job(f"{gcs}/run", price=2))
    assert usage.stored_cost(f"{gcs}/run", 0.5) == pytest.approx({"chip_hours": 48, "dollars": 32 * 0.5 + 16 * 2})


@pytest.mark.parametrize(("away", "counted"), [(600, 600), (10 * HOUR, 1800)])
@pytest.mark.parametrize("successor", ["reap", "retry"])
def test_a_dead_flows_slice_counts_until_it_is_freed_or_deletes_itself(tries, clock, gcs, away, counted, successor):
    job = slice_job(f"{gcs}/run")
    dead = Lease(job.recipe, job.run_dir)
    dead.run(job, print)
    dead.target.meter.save()
    for renewal in (dead.renewal, dead.target.meter.renewal):
        renewal.stop()
    dead.held.close()
    clock.now += away
    assert free_if_abandoned(dead.uri) if successor == "reap" else run_job(job) == {}
    hours = 1 + counted / HOUR + (successor == "retry")
    assert usage.stored_cost(job.run_dir, None)["chip_hours"] == pytest.approx(16 * hours)


def test_a_sweep_pays_for_its_runs_and_for_the_time_between_them(tries, clock, gcs):
    first, second = (slice_job(f"{gcs}/{name}", price=1.5) for name in ("first", "second"))
    with lending(first.recipe, f"{gcs}/sweep"):
        run_job(first)
        clock.now += HOUR / 2
        run_job(second)
    assert usage.stored_cost(first.run_dir, None) == pytest.approx({"chip_hours": 16, "dollars": 24})
    assert usage.stored_cost(f"{gcs}/sweep", None) == pytest.approx({"chip_hours": 40, "dollars": 60})


@pytest.mark.parametrize(("platform", "chips"), [("tpu", 4), ("cuda", 2), ("cpu", 0)])
def test_this_machines_own_chips_count_also_without_a_runs_folder(clock, tmp_path, monkeypatch, platform, chips):
    def work(*_):
        clock.now += HOUR

    monkeypatch.setenv("PODTUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("tpu_engine.hardware.chips.count", lambda: 4)
    monkeypatch.setattr("tpu_engine.hardware.chips.gpu_count", lambda: 2)
    monkeypatch.setattr(Children, "run", work)
    job = make_job("describe", tmp_path / "run", platform=platform, price=3)
    with lease(job.recipe, "") as workers:
        workers.run(job, print)
    assert workers.cost() == pytest.approx({"chip_hours": chips, "dollars": 3 * chips})


def test_a_store_that_fails_or_is_damaged_costs_the_count_and_not_the_run(tmp_path):
    (tmp_path / "blocked").write_text("")
    store.write_bytes(f"{tmp_path}/damaged/usage/a.json", b"{")
    with warnings.collecting() as found:
        meter = usage.Meter(None, 0)
        meter.charge([f"{tmp_path}/blocked"])
        meter.start(4)
        meter.stop()
        assert usage.stored_cost(f"{tmp_path}/damaged", None) == {"chip_hours": 0}
    assert len(found) == 2 and all("chip-hours" in sentence for sentence in found)


def test_a_slices_name_gives_its_chips():
    names = ("v3-8", "v4-32", "v5p-8", "tpu7x-8", "v5e-16", "v5litepod-8", "v6e-1")
    assert [Tpu(type=name).chips() for name in names] == [4, 16, 4, 4, 16, 8, 1]


def test_costs_in_words():
    priced, unpriced = {"chip_hours": 1234.5, "dollars": 1481.4}, {"chip_hours": 0.25}
    assert cost_in_words(priced) == "1,234 chip-hours, $1,481.40"
    assert cost_in_words(unpriced) == "0.25 chip-hours" and cost_in_words({"chip_hours": 0, "dollars": 0}) == ""
    assert total_cost([priced, priced]) == {"chip_hours": 2469, "dollars": 2962.8}
    assert total_cost([priced, unpriced]) == {"chip_hours": 1234.75}
