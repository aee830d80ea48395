"""A run's checkpoints: written in the background, checked when read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp

from tpu_engine import runs, store
from tpu_engine.errors import PodtuneError
from tpu_engine.job import emit
from tpu_engine.sharding import any_process
from tpu_engine.training.step import State
from tpu_engine.weights.loading import checksum, restore


class Unreadable(Exception):
    """A checkpoint is damaged, or its storage is away; a retry may tell which."""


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
        self.retention = _Retention(keep)
        options = ocp.CheckpointManagerOptions(preservation_policy=self.retention, cleanup_tmp_directories=True)
        self.manager = ocp.CheckpointManager(self.folder, options=options)

    def save(self, step: int, state: State, best: int | None) -> None:
        """`best` is a step to keep however old it is."""
        self.manager.wait_until_finished()  # The last save may still be deleting old ones.
        self.retention.best = best
        if not _finite(state.weights):  # It must not push a good checkpoint out.
            raise PodtuneError(f"the weights are not finite after step {step}; lower train.learning_rate")
        items = {name: item for name, item in state._asdict().items() if item}
        facts = {"format": runs.FORMAT, "checksums": {name: checksum(item) for name, item in items.items()}}
        trees = {name: ocp.args.PyTreeSave(item) for name, item in items.items()}
        self.manager.save(step, args=ocp.args.Composite(facts=ocp.args.JsonSave(facts), **trees), force=True)

    def newest(self, like: State) -> tuple[int, State | None]:
        """The last checkpoint that reads whole, or step 0 if there is none yet."""
        steps = sorted(self.manager.all_steps(), reverse=True)
        for step in steps:
            try:
                state = State(
                    *(item and read_item(self.folder, step, name, item) for name, item in like._asdict().items())
                )
            except Unreadable as error:
                if step == steps[-1]:
                    raise Unreadable(f"{error}. No older one is left: delete {self.folder} to start again") from error
                emit("log", level="warning", message=f"{error}. Falling back to the checkpoint before it.")
                continue
            for damaged in steps[: steps.index(step)]:
                self.manager.delete(damaged)
            return step, state
        return 0, None

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        # Our own errors are raised on every process alike. After any other, waiting for the save could hang.
        if error is None or isinstance(error, PodtuneError):
            self.manager.close()


def read_item(folder: str, step: int, name: str, like: Any) -> Any:
    """Every process gets the item, or every process raises."""
    path, problem, facts, item = store.join(folder, str(step)), None, None, None
    try:
        facts = store.read_json(store.join(path, "facts", "metadata"))
        store.check_format(path, facts, runs.FORMAT)
        item = restore(store.join(path, name), like)
    except PodtuneError:
        raise
    except Exception as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            raise
        problem = str(error)[:300]
    if any_process(problem is not None) or facts is None:
        raise Unreadable(f"Checkpoint {path} cannot be read: {problem or 'it failed on another host'}")
    if checksum(item) != facts["checksums"][name]:
        raise Unreadable(f"Checkpoint {path} is corrupt: the checksum of its {name} differs")
    return item


@jax.jit
def _finite(tree: Any) -> jax.Array:
    return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]).all()
