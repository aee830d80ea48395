"""A run's checkpoints are written in the background, and checked when they are read."""

import contextvars
import json
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import orbax.checkpoint as ocp
from pydantic import BaseModel, ValidationError

from tpu_engine.errors import PodtuneError
from tpu_engine.hardware.sharding import any_process
from tpu_engine.storage import orbax_internals, store
from tpu_engine.training.selection import Selection
from tpu_engine.training.step import TrainState
from tpu_engine.weights.checksum import checksum, plain_sum, summarize
from tpu_engine.weights.loading import restore, share_in_bytes, transfer_progress

T = TypeVar("T")
FORMAT = 2
# tensorstore's errors begin with these status codes when a file is missing, cut short or garbled.
DAMAGE_CODES = ("NOT_FOUND:", "DATA_LOSS:", "OUT_OF_RANGE:", "FAILED_PRECONDITION:")
# Orbax would give a save up after 20 minutes, even one that is going well. A hung one is found by its silence.
SAVE_TIMEOUT_SECONDS = 7 * 24 * 3600


class DamagedCheckpoint(Exception):
    """A checkpoint's files were read twice, and were wrong both times."""


class UnreachableCheckpoint(Exception):
    """A read failed in a way that says nothing of the files, so the checkpoint is kept and the job is tried again."""


class Facts(BaseModel):
    """A checkpoint holds these facts beside its arrays."""

    format: int
    checksums: dict[str, int]
    evaluations: dict[int, float] | None = None
    """For each evaluated step, this has the score that picks the best. Format 1 has them in metrics.jsonl alone."""
    unwritten_metrics: list[str] = []
    """metrics.jsonl may lack these lines, which go up to this step."""
    earlier_steps: int = 0
    """Under `train.start_from`, the weights had been trained for so many steps before this run."""


@dataclass
class _Retention:
    newest: int
    best: int | None = None

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        kept = [self.best, *sorted(checkpoint.step for checkpoint in checkpoints)[-self.newest :]]
        return [checkpoint.step in kept for checkpoint in checkpoints]


class Checkpoints:
    def __init__(self, run_dir: str, keep: int) -> None:
        self.folder = store.join(run_dir, "checkpoints")
        self.earlier_steps = 0
        self.retention = _Retention(keep)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self.retention,
            cleanup_tmp_directories=True,
            async_options=ocp.AsyncOptions(timeout_secs=SAVE_TIMEOUT_SECONDS),
        )
        self.manager = ocp.CheckpointManager(self.folder, options=options)
        self.watcher = ThreadPoolExecutor(1, "checkpoint_progress")
        self.last_save: Future[None] | None = None

    def save(self, step: int, state: TrainState, selection: Selection, unwritten_metrics: list[str]) -> None:
        """Start to save a step. Old checkpoints go when it is done, but never the selection's best."""
        self.wait()  # The last save may still be deleting old ones.
        self.retention.best = selection.kept
        items = {name: item for name, item in state._asdict().items() if item}
        summaries = {name: summarize(item) for name, item in items.items()}
        if not summaries["weights"].is_finite:  # It must not push a good checkpoint out.
            raise PodtuneError(f"the weights are not finite after step {step}; lower train.learning_rate")
        facts = Facts(
            format=FORMAT,
            checksums={name: summary.checksum for name, summary in summaries.items()},
            evaluations=selection.scores,
            unwritten_metrics=unwritten_metrics,
            earlier_steps=self.earlier_steps,
        )
        trees = {name: ocp.args.PyTreeSave(item) for name, item in items.items()}
        contents = ocp.args.Composite(facts=ocp.args.JsonSave(facts.model_dump(mode="json")), **trees)
        self.manager.save(step, args=contents, force=True)
        self.last_save = self.watcher.submit(contextvars.copy_context().run, self._watch, step, share_in_bytes(items))

    def wait(self) -> None:
        """Wait until the last save is whole, and raise if it failed."""
        if self.last_save:
            self.last_save.result()

    def steps(self) -> list[int]:
        return sorted(self.manager.all_steps())

    def read(self, step: int, like: TrainState) -> TrainState:
        items = {name: read_item(self.folder, step, name, item) for name, item in like._asdict().items() if item}
        return like._replace(**items)

    def delete_after(self, step: int) -> None:
        for later in self.steps():
            if later > step:
                self.manager.delete(later)

    def _watch(self, step: int, expected_bytes: int) -> None:
        with transfer_progress(f"saving step {step}", expected_bytes, "written"):
            self.manager.wait_until_finished()

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.watcher.shutdown(wait=False)
        # Our own errors are raised on every process alike. After any other, waiting for the save could hang.
        if error is None or isinstance(error, PodtuneError):
            self.wait()
            self.manager.close()


def read_facts(folder: str, step: int) -> Facts:
    path = store.join(folder, str(step))

    def read() -> Facts:
        found = orbax_internals.read_json_item(path, "facts")
        store.check_format(path, found, FORMAT)
        return Facts.model_validate(found)

    return _confirmed(lambda: _on_all_processes(path, read))


def read_item(folder: str, step: int, name: str, like: Any) -> Any:
    """Read one part of a checkpoint, such as its weights, with the types and shardings of `like`."""
    path = store.join(folder, str(step))
    facts = read_facts(folder, step)
    summed = plain_sum if facts.format == 1 else checksum

    def load() -> Any:
        with transfer_progress(f"loading the {name} of step {step}", share_in_bytes(like), "read"):
            return restore(store.join(path, name), like)

    def read() -> Any:
        item = _on_all_processes(path, load)
        if summed(item) != facts.checksums[name]:
            raise DamagedCheckpoint(f"Checkpoint {path} is corrupt: the checksum of its {name} differs")
        return item

    return _confirmed(read)


def _confirmed(read: Callable[[], T]) -> T:
    """Damage gets a checkpoint deleted, so one bad read does not count."""
    try:
        return read()
    except DamagedCheckpoint:
        pass  # The second try comes after this block, in which the traceback keeps the first one's arrays alive.
    return read()


def _on_all_processes(path: str, read: Callable[[], T]) -> T:
    """Every process gets what it read, or every process raises the same kind of error."""
    failure = None
    try:
        found = read()
    except PodtuneError:
        raise
    except Exception as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            raise
        failure = error
    if not any_process(failure is not None):
        return found
    problem = f"Checkpoint {path} cannot be read: {str(failure or 'it failed on another host')[:300]}"
    if any_process(failure is not None and not _shows_damage(failure)):
        raise UnreachableCheckpoint(
            f"{problem}. It is kept; if this does not pass, delete it to go back to an older one"
        )
    raise DamagedCheckpoint(problem)


def _shows_damage(error: BaseException) -> bool:
    if isinstance(error, FileNotFoundError | json.JSONDecodeError | UnicodeDecodeError | ValidationError):
        return True
    if str(error).startswith(DAMAGE_CODES):
        return True
    return error.__cause__ is not None and _shows_damage(error.__cause__)
