"""This process does a lease's jobs on a host: `python -P -m tpu_engine JOB.json`.

It imports JAX only once the environment is set.
"""

import os
import sys
import traceback
from pathlib import Path

from tpu_engine.errors import PodtuneError, Stopped
from tpu_engine.imports import without_garbage_collection
from tpu_engine.planning.on_devices.faults import VMEM_REMEDY, explain_vmem
from tpu_engine.protocol.events import ErrorEvent, OnEvent, ResultEvent, emit
from tpu_engine.protocol.job import Job
from tpu_engine.protocol.progress import reporting_progress
from tpu_engine.protocol.stages import parse_job
from tpu_engine.storage import disk
from tpu_engine.worker import startup
from tpu_engine.worker.mailbox import Mailbox

OUT_OF_MEMORY = (
    "out of memory. Raise train.accumulation, lower data.max_length, set train.remat: full, "
    "train with model.lora, or take more chips.\n"
)


def main(job_file: Path) -> int:
    """Do the job in the file, and then each that the parent puts there. Started by hand, it does only the first."""
    try:
        job = parse_job(job_file.read_bytes())
        lifeline = startup.Lifeline(job.recipe.compute.max_silence) if "PODTUNE_RANK" in os.environ else None
        with disk.naming_full_disk(job.output_folder), without_garbage_collection():
            startup.join(job)
        if lifeline:
            do_jobs(job, Mailbox(job_file), lifeline)
        else:
            emit(do_job(job, emit))
        startup.leave()
        return 0
    except Exception as error:
        return report(error)


def do_jobs(job: Job, mailbox: Mailbox, lifeline: startup.Lifeline) -> None:
    """Do one job after another, until none comes."""
    from tpu_engine.worker import memory

    while True:
        memory.tune_allocator(job.takes_steps)
        result = do_job(job, lifeline.emit_progress)
        mailbox.open()  # The next job may be sent as soon as the result is out.
        emit(result)
        if not mailbox.wait(lifeline.told_to_stop):
            return
        memory.free_devices()
        job = parse_job(mailbox.job_file.read_bytes())


def do_job(job: Job, on_progress: OnEvent) -> ResultEvent:
    """Do this process's share of a job, and wait until the other processes have done theirs."""
    from tpu_engine.worker.handlers import run
    from tpu_engine.worker.readiness import check_ready

    startup.announce()
    with disk.naming_full_disk(job.output_folder), startup.aborting_on_failed_save(job.output_folder):
        with reporting_progress(on_progress):
            check_ready(job)
            result = run(job)
        startup.wait_for_peers()
    return ResultEvent(stage=job.stage, result=result)


def report(error: Exception) -> int:
    """Tell the orchestrator of a failure, and return the exit code."""
    if explanation := explain_vmem(str(error)):
        error = PodtuneError(f"{explanation} {VMEM_REMEDY}.\n{str(error)[:1000]}")
    elif is_out_of_memory(error):
        error = PodtuneError(OUT_OF_MEMORY + str(error)[:1000])
    if not isinstance(error, PodtuneError):
        traceback.print_exception(error)
        emit(ErrorEvent(message=f"{type(error).__name__}: {error}"))
        return 1
    stop_reason = error.reason if isinstance(error, Stopped) else None
    emit(ErrorEvent(message=str(error), exit_code=error.exit_code, stop_reason=stop_reason))
    if isinstance(error, Stopped):  # Every process stops at the same step, and some may still be saving.
        startup.leave()
    return error.exit_code


def is_out_of_memory(error: Exception) -> bool:
    # Cloud Storage says RESOURCE_EXHAUSTED too, of a rate limit, which passes.
    text = str(error).lower()
    is_from_xla = "resource_exhausted" in text and any(word in text for word in ("memory", "allocat", "hbm"))
    return isinstance(error, MemoryError) or is_from_xla


if __name__ == "__main__":
    code = 1
    try:
        code = main(Path(sys.argv[1]))
        sys.stdout.flush()
    finally:
        os._exit(code)  # JAX's exit handler would wait for peers that are waiting for this process.
