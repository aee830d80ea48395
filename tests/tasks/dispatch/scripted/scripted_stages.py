"""Stages that fail, hang or finish on request. The recipe's name picks one."""

import os
import signal
import time

from tpu_engine.errors import BadInput, Stopped, StopReason
from tpu_engine.protocol.events import ProgressEvent, StepEvent, emit
from tpu_engine.storage import store


def run(job):
    import jax

    print("hello from", jax.process_index())
    return globals().get(job.recipe.name, describe)(job, jax)


def describe(job, jax):
    from jax.experimental import multihost_utils

    emit(StepEvent(steps=1, step=1, rank=jax.process_index()))
    return {
        "devices": jax.device_count(),
        "ranks": multihost_utils.process_allgather(jax.process_index()).ravel().tolist(),
        "name": job.recipe.name,
        "run_dir": job.run_dir,
        "token": store.digest(os.environ.get("HF_TOKEN")),
        "secrets": {name: store.digest(os.environ.get(name)) for name in job.recipe.compute.secrets},
    }


def prints_its_secrets(job, jax):
    print("with", os.environ["JUDGE_API_KEY"])
    raise BadInput(f"the reward raised KeyError('DB_PASSWORD'): {os.environ.get('DB_PASSWORD')}")


def names_its_process(job, jax):
    from jax.experimental import multihost_utils

    return {"stage": job.stage, "pids": multihost_utils.process_allgather(os.getpid()).ravel().tolist()}


def last_rank_refuses(job, jax):
    if jax.process_index() == jax.process_count() - 1:
        raise BadInput("data.train: no rows")
    time.sleep(600)


def crashes(job, jax):
    raise ConnectionError("the bucket is away")


def runs_out_of_time(job, jax):
    raise Stopped("in words of its own", StopReason.TIME_LIMIT)


def exhausts_memory(job, jax):
    jax.numpy.ones(2**46, "float32").block_until_ready()


def waits(job, jax):
    """Like the training loop: works until the file `go` exists, and saves on SIGTERM."""
    from jax.experimental import multihost_utils

    signals = []
    signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
    store.write_bytes(f"{job.run_dir}/pids/{jax.process_index()}-{os.getpid()}", b"")
    for step in range(1, 6000):
        flags = multihost_utils.process_allgather(jax.numpy.array([len(signals), store.exists(f"{job.run_dir}/go")]))
        emit(StepEvent(steps=6000, step=step))
        if flags.reshape(-1, 2)[:, 0].any():
            save(job, jax, step)
            raise Stopped("stopped by SIGTERM")
        if flags.reshape(-1, 2)[:, 1].any():
            return {"steps": step, "pid": os.getpid()}
        time.sleep(0.1)


def save(job, jax, step):
    """A checkpoint of one weight that is full of the step's number, of which each process has a shard."""
    from tpu_engine.training.checkpoints import Checkpoints
    from tpu_engine.training.selection import Selection
    from tpu_engine.training.step import TrainState

    sharded = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "fsdp"), jax.P("fsdp"))
    weights = {"w": jax.numpy.full(4, step, "float32", device=sharded)}
    with Checkpoints(job.run_dir, keep=1) as checkpoints:
        checkpoints.save(step, TrainState(weights, {}, {}), Selection(job.recipe), [])


def gets_further(job, jax):
    """Each try does one more of three pieces, and then crashes."""
    tries = store.files(f"{job.run_dir}/tries")
    store.write_json(f"{job.run_dir}/tries/{len(tries)}", job.time_spent)
    emit(ProgressEvent(work="pieces", done=len(tries) + 1, total=3))
    if len(tries) < 2:
        raise ConnectionError("the bucket is away")
    return {"tries": len(tries) + 1}
