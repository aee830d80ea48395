"""Finding a run's checkpoints without loading them, and holding one while it is exported.

The export of a checkpoint has a folder of its own in the run, which looks like a run that ended at that step.
"""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tpu_engine.errors import BadInput
from tpu_engine.storage import orbax_internals, records, runs, store

PARALLEL_COPIES = 32
NEEDED_FOR_EXPORT = ("weights/", "facts/")


@dataclass(frozen=True)
class KeptCheckpoint:
    """A checkpoint is identified by its run and its step. Its files may have been deleted since."""

    run_dir: str
    step: int

    @property
    def uri(self) -> str:
        return store.join(self.run_dir, "checkpoints", str(self.step))

    def digest(self) -> str:
        """Identify the weights, even once they have been deleted. A run's fingerprint covers all that decides them."""
        return store.digest([self.run_dir.rpartition("/")[2], runs.read_lineage(self.run_dir).created, self.step])

    def require(self) -> None:
        """Raise `BadInput` unless the run still has this checkpoint."""
        steps = kept_steps(self.run_dir)
        if self.step not in steps:
            kept = f"it keeps {', '.join(map(str, steps))}" if steps else "it has none"
            raise BadInput(f"the run {self.run_dir} has no checkpoint of step {self.step}; {kept}")


def kept_steps(run_dir: str) -> list[int]:
    """List the steps of a run whose checkpoints have been saved whole."""
    steps = []
    for folder in store.folders(store.join(run_dir, "checkpoints")):
        name = folder.rpartition("/")[2]
        if name.isdecimal() and orbax_internals.is_committed(folder):
            steps.append(int(name))
    return sorted(steps)


def checkpoint_at(uri: str) -> KeptCheckpoint | None:
    """Return the checkpoint that a location of the form RUN/checkpoints/N names, whether or not it is still there."""
    found = re.fullmatch(r"(.+)/checkpoints/([0-9]+)/?", uri)
    if found and runs.is_run(found[1]):
        return KeptCheckpoint(found[1], int(found[2]))
    return None


def final_checkpoint(run_dir: str) -> KeptCheckpoint:
    """Return the checkpoint that a run exports. A run that is still training has none, as its newest keeps changing."""
    if not runs.is_run(run_dir):
        raise BadInput(f"{run_dir} is neither a run's folder, STORE/runs/NAME/FINGERPRINT, nor RUN/checkpoints/N")
    trained = records.load_record(run_dir, "train")
    if trained is None:
        kept = ", ".join(map(str, kept_steps(run_dir))) or "none yet"
        raise BadInput(f"{run_dir} has not finished training; name one of its steps ({kept}) as RUN/checkpoints/N")
    return KeptCheckpoint(run_dir, trained.result["final_step"])


def step_folder(checkpoint: KeptCheckpoint) -> str:
    """Name the folder into which a checkpoint is exported."""
    return store.join(checkpoint.run_dir, "steps", str(checkpoint.step))


def hold_checkpoint(checkpoint: KeptCheckpoint) -> None:
    """Copy a checkpoint's weights into its step's folder, because a run that is training deletes old checkpoints.

    No bytes travel: the copies are hard links, or are made by the bucket.
    """
    folder = step_folder(checkpoint)
    held = KeptCheckpoint(folder, checkpoint.step)
    record = records.load_record(folder, "train")
    if record and records.damage(folder, record) is None:
        return
    checkpoint.require()
    names = [name for name in store.files(checkpoint.uri) if name.startswith(NEEDED_FOR_EXPORT)]
    try:
        with ThreadPoolExecutor(PARALLEL_COPIES) as pool:
            list(pool.map(lambda name: store.copy(store.join(checkpoint.uri, name), store.join(held.uri, name)), names))
    except FileNotFoundError:
        raise BadInput(f"{checkpoint.uri} was deleted as it was read; export a later step") from None
    result = {"steps": checkpoint.step, "final_step": checkpoint.step, "digest": checkpoint.digest()}
    outputs = records.list_outputs(folder, [f"checkpoints/{checkpoint.step}"])
    records.save_record(folder, "train", records.StageRecord(inputs=store.digest(None), result=result, outputs=outputs))


def release_checkpoint(checkpoint: KeptCheckpoint) -> None:
    """Delete the copy that `hold_checkpoint` made."""
    store.remove(store.join(step_folder(checkpoint), "checkpoints"))
