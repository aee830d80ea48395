"""Two things are carried from one try of a job to the next: how far it has come, and how much of its time is spent."""

import math
import time

from tpu_engine.errors import Stopped, StopReason
from tpu_engine.protocol.events import ProgressEvent, StepEvent
from tpu_engine.protocol.job import Job
from tpu_engine.protocol.stages.train import TrainJob


class FurthestProgress:
    """This tracks the furthest that any try has come.

    A failure after new progress does not count towards giving the job up.
    """

    def __init__(self) -> None:
        self.least_left: dict[tuple[str, str], int] = {}  # The keys are a process and a piece of work.
        self.has_advanced = False

    def note(self, rank: str, event: StepEvent | ProgressEvent) -> None:
        """Record a process's progress.

        It is measured by what is left, because work that resumes may count its finished pieces or leave them out.
        """
        if isinstance(event, StepEvent):
            key = ("", "training")  # The leader may be another process in each try.
            left = event.steps - event.step
        else:
            key = (rank, event.work)
            left = event.total - event.done
        if left < self.least_left.get(key, math.inf):
            self.least_left[key] = left
            self.has_advanced = True

    def take_advance(self) -> bool:
        """Tell whether the job has come further since this was last asked."""
        has_advanced = self.has_advanced
        self.has_advanced = False
        return has_advanced


class TimeLimit:
    """This counts `train.time_limit` from a training job's first start, by the wall clock since a laptop may sleep."""

    def __init__(self) -> None:
        self.deadline = math.inf

    def apply(self, job: Job) -> Job:
        """Start the clock at a training job's first try, and return the job with the time that is spent."""
        limit = job.recipe.train.time_limit
        if isinstance(job, TrainJob) and limit is not None and self.deadline == math.inf:
            self.deadline = time.time() + limit
        return self.with_time_spent(job)

    def with_time_spent(self, job: Job) -> Job:
        """Return the job with the time that earlier tries have spent."""
        limit = job.recipe.train.time_limit
        if not isinstance(job, TrainJob) or limit is None or self.deadline == math.inf:
            return job
        return job.model_copy(update={"time_spent": limit - self.seconds_left()})

    def seconds_left(self) -> float:
        return self.deadline - time.time()

    def check(self) -> None:
        """Refuse another try once the time is up."""
        if self.seconds_left() <= 0:
            raise self.stop()

    def stop(self) -> Stopped:
        reason = StopReason.TIME_LIMIT
        return Stopped(f"Stopped by {reason} before training could start anew. Running it again resumes.", reason)
