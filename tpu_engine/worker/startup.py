"""Start-up gives a process its lifeline, its devices and its peers. JAX is imported here, and no earlier."""

import contextlib
import itertools
import logging
import os
import signal
import stat
import sys
import threading
from collections.abc import Iterator

from tpu_engine.errors import BadInput, PodtuneError
from tpu_engine.hardware import chips, gpu_memory
from tpu_engine.protocol.events import ErrorEvent, Event, JoinedEvent, emit
from tpu_engine.protocol.job import Job
from tpu_engine.storage import disk, orbax_internals
from tpu_engine.worker.installed import check_libtpu

HEARTBEAT_SECONDS = 20  # A peer that is silent for this long is dead. JAX's own threads beat, whatever Python does.
PEER_SECONDS = 24 * 3600  # A process waits this long for another that is still saving or uploading.

_job_numbers = itertools.count()


class Lifeline:
    """A lifeline turns a byte on stdin, its end or Ctrl-C into SIGTERM. Training then saves, and other stages end.

    Once told to stop, the process kills itself if it makes no progress for `max_silence` seconds.
    """

    def __init__(self, max_silence: float) -> None:
        self.max_silence = max_silence
        self.told_to_stop = threading.Event()
        self.progressed = threading.Event()
        signal.signal(signal.SIGINT, lambda *_: os.kill(os.getpid(), signal.SIGTERM))
        threading.Thread(target=self._watch, daemon=True).start()

    def emit_progress(self, event: Event) -> None:
        self.progressed.set()
        emit(event)

    def _watch(self) -> None:
        asked = os.read(0, 1)  # A parent that wants a stop writes a byte; one that died writes nothing.
        if not asked and stat.S_ISFIFO(os.fstat(1).st_mode):
            nowhere = os.open(os.devnull, os.O_WRONLY)  # A write to its pipe would raise, and cost the checkpoint.
            os.dup2(nowhere, 1)
            os.dup2(nowhere, 2)
        self.told_to_stop.set()
        os.kill(os.getpid(), signal.SIGTERM)
        while self.progressed.wait(self.max_silence):
            self.progressed.clear()
        os.kill(os.getpid(), signal.SIGKILL)


def join(job: Job) -> None:
    """Take this host's devices and meet the other processes of the job."""
    compute = job.recipe.compute
    platform = chips.platform_for(compute.wanted_platform(), is_remote=compute.target != "local")
    if platform != "auto":  # Told which, JAX raises when it cannot have it; left to choose, it may settle for the CPU.
        os.environ["JAX_PLATFORMS"] = "cpu" if platform == "cpu" else f"{platform},cpu"
    if not chips.count():
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # An installed libtpu would ask a metadata server that is not there.
    if platform == "tpu":
        _check_tpu()
    if platform == "cuda" and not chips.has_cuda_plugin():
        raise BadInput(
            "this Python's JAX cannot use a GPU: install podtune with its cuda extra or, for hosts that podtune sets "
            "up, set compute.platform: cuda (compute.platform: cpu uses the CPU)"
        )
    gpu_memory.raise_limits()

    import jax

    sys.unraisablehook = _report_unraisable
    if compute.devices_per_process:
        jax.config.update("jax_num_cpu_devices", compute.devices_per_process)
        if compute.devices_per_process > 1:  # Each holds a thread while it waits in a collective.
            os.environ.setdefault("PJRT_NPROC", str(max(3 * compute.devices_per_process, os.cpu_count() or 1)))
    if (processes := int(os.environ.get("PODTUNE_PROCESSES", 1))) > 1:
        address = os.environ["PODTUNE_COORDINATOR"]
        jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from the training loop.
        jax.distributed.initialize(
            address,
            processes,
            int(os.environ["PODTUNE_RANK"]),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address if address.startswith("127.") else None,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
            shutdown_timeout_seconds=PEER_SECONDS,
        )
    try:
        jax.devices()
    except RuntimeError as error:
        if processes > 1 and platform != "cuda":
            raise  # A peer's failure looks the same from here.
        raise PodtuneError(f"JAX cannot use this machine's devices (compute.platform: {platform}): {error}") from None
    if platform == "cuda" and jax.default_backend() != "gpu":  # Without NVIDIA's driver, JAX silently passes over cuda.
        raise BadInput("the recipe asks for a GPU, and this machine has none (compute.platform: cpu uses the CPU)")


def announce() -> None:
    """Tell the orchestrator that a job begins. On a pod the wiring numbers the processes, so any host may lead."""
    import jax

    devices = jax.devices()
    emit(JoinedEvent(leader=jax.process_index() == 0, devices=len(devices), platform=devices[0].platform))


@contextlib.contextmanager
def aborting_on_failed_save(folder: str) -> Iterator[None]:
    """End the process if a background save to `folder` fails during the block."""
    from absl import logging as absl  # Its logger has a class of its own.

    handler = _AbortOnFailedSave(folder)
    absl.get_absl_logger().addHandler(handler)
    try:
        yield
    finally:
        absl.get_absl_logger().removeHandler(handler)


class _AbortOnFailedSave(logging.Handler):
    """This handler ends the process when a background save fails.

    Orbax only logs it: one host would train on until its next save, and several would wait at a barrier for 10 minutes.
    """

    def __init__(self, folder: str) -> None:
        super().__init__(logging.ERROR)
        self.folder = folder

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        if error and (full := disk.as_disk_full(error, self.folder)):
            emit(ErrorEvent(message=str(full), exit_code=full.exit_code))
            os._exit(1)
        if error and record.threadName == orbax_internals.SAVE_THREAD:
            emit(ErrorEvent(message=f"a checkpoint was not saved: {error}"[:1000]))
            os._exit(1)


def _report_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    """Print an unraisable error, unless it is one of the many that tensorstore adds after a failed write."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def _check_tpu() -> None:
    if holders := chips.holders():
        raise PodtuneError(f"the TPU is held by {', '.join(holders.values())}: end it, or run `podtune pod kill --all`")
    if not chips.count():
        raise BadInput("the recipe asks for a TPU, and this machine has none (compute.platform: cpu uses the CPU)")
    check_libtpu()


def wait_for_peers() -> None:
    """Wait until every process has finished its share of a job. A collective would time out on a slow upload."""
    import jax

    if jax.process_count() > 1:
        from orbax.checkpoint.multihost import get_barrier_sync_fn

        get_barrier_sync_fn()(key=f"job-{next(_job_numbers)}", timeout_ms=PEER_SECONDS * 1000)


def leave() -> None:
    """Wait for the other processes, which would take an early exit for a crash."""
    import jax

    jax.distributed.shutdown()
