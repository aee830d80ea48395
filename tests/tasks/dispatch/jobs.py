"""Scripted jobs, and ways to start and watch them."""

import os
import time
from pathlib import Path

import jax
import psutil

from tasks.dispatch import lease
from tests.waiting import wait_during
from tpu_engine.protocol.events import LogEvent
from tpu_engine.protocol.stages.train import TrainJob
from tpu_engine.recipe import Recipe
from tpu_engine.storage import store
from tpu_engine.training.checkpoints import read_item

# A PYTHONPATH for jobs: the scripts, and this checkout's engine rather than an installed one.
SCRIPTED = f"{Path(__file__).parent / 'scripted'}:{Path(__file__).parents[3]}"


def make_job(script, run_dir, **compute):
    """The store is the folder that holds `run_dir`."""
    compute = {"env": {"PYTHONPATH": SCRIPTED}, **compute}
    values = {
        "name": script,
        "store": str(run_dir).rpartition("/")[0],
        "model": {"source": "/none"},
        "compute": compute,
    }
    return TrainJob(recipe=Recipe.model_validate(values), run_dir=str(run_dir), converted=str(run_dir))


def run_job(job, events=None):
    with lease(job.recipe, job.run_dir) as workers:
        return workers.run(job, ([] if events is None else events).append)


def said(events):
    return "\n".join(event.message for event in list(events) if isinstance(event, LogEvent))


def started(job):
    """The pid of each process that has begun the script `waits`, by rank."""
    return [int(name.split("-")[1]) for name in store.files(f"{job.run_dir}/pids") if name[0] != "."]


def processes_of(job, count, flow):
    """The first `count` processes to begin the script `waits`. `flow` is the process or the future that runs it."""
    wait_during(flow, lambda: len(started(job)) >= count, pause=0.2)
    return [psutil.Process(pid) for pid in started(job)]


def age_heartbeats(folder, seconds):
    """Make it look to the hosts whose disks are in `folder` as if their last heartbeat came so long ago."""
    for file in folder.glob("*/**/podtune/jobs/*/heard"):
        os.utime(file, (time.time() - seconds,) * 2)


def finish(job):
    store.write_bytes(f"{job.run_dir}/go", b"")


def has_saved(job):
    """Whether the script `waits` has left a whole checkpoint."""
    folder = f"{job.run_dir}/checkpoints"
    (step,) = (int(path.rpartition("/")[2]) for path in store.folders(folder))
    like = {"w": jax.ShapeDtypeStruct((4,), "float32", sharding=jax.sharding.SingleDeviceSharding(jax.devices()[0]))}
    return read_item(folder, step, "weights", like)["w"].tolist() == [step] * 4


def with_data(job, folder, gib):
    """The job, with training data of this size in a sparse file."""
    folder.mkdir()
    with (folder / "tokens.npy").open("wb") as file:
        file.truncate(gib * 2**30)
    return TrainJob.of(job, train_data=str(folder))
