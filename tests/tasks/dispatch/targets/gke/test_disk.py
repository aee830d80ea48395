"""The room that a pod asks for, against what it writes."""

from importlib import metadata

from tasks.dispatch.launch.libraries import pinned_versions
from tasks.dispatch.targets.gke import causes, disk
from tasks.dispatch.targets.gke.records import PodState
from tests.tasks.dispatch.jobs import make_job, with_data
from tpu_engine.protocol.stages.export import ExportJob
from tpu_engine.recipe.compute import Compute
from tpu_engine.recipe.scoring import Evaluate

LIBTPU_GIB = 1  # This is an allowance, since the tests do without libtpu.


def test_the_libraries_fit_twice():
    records = "".join(metadata.distribution(name).read_text("RECORD") for name in pinned_versions(("benchmarks",)))
    gib = sum(int(line.rpartition(",")[2] or 0) for line in records.splitlines()) / 2**30
    assert 1 < gib < disk.LIBRARIES_GIB / 2 - LIBTPU_GIB


def test_each_thing_that_a_pod_writes_counts_once(tmp_path):
    job = with_data(make_job("waits", tmp_path / "run"), tmp_path / "data", gib=30)
    assert disk.needed_gib(Compute(), []) == 7
    assert disk.needed_gib(Compute(), [job, ExportJob.of(job)]) == disk.needed_gib(Compute(), [ExportJob.of(job)]) == 37
    assert disk.needed_gib(Compute(packages=["torch"]), [job]) == 45
    assert disk.needed_gib(Compute(packages=["torch"], python="python3"), [job]) == 32
    with_tasks = job.recipe.model_copy(update={"evaluate": Evaluate(tasks=["gsm8k"])})
    assert disk.needed_gib(Compute(), [ExportJob.of(job, recipe=with_tasks)]) == 45


def test_nodes_with_too_little_disk_are_named_as_the_cause():
    unplaced = "0/2 nodes are available: 2 Insufficient ephemeral-storage."
    pod = PodState("pod", "uid", "job", 0, "", False, False, unplaced=unplaced, eviction=None, containers=[])
    (cause,) = causes.causes([pod], [], hosts=1)
    assert "larger boot disks" in cause.text
