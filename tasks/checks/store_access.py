"""Before any host is leased, this checks that the store can be written, and that the disks have room."""

import errno
import uuid

from prefect import get_run_logger

from tasks.checks.pinning import Pinned
from tasks.dispatch import check_target
from tasks.reporting.warnings import warn
from tpu_engine.errors import BadInput
from tpu_engine.models.families import architecture, for_images
from tpu_engine.models.layers.kind import count_weights
from tpu_engine.models.spec.config import read_config
from tpu_engine.models.spec.weight_specs import is_vision, weight_specs
from tpu_engine.protocol.job import RunJob
from tpu_engine.protocol.stages.train import TrainJob
from tpu_engine.storage import disk, store

SLICE_DISK_BYTES = 100 * 10**9  # Each host of a Cloud TPU has this disk.
SLICE_FREE_BYTES = 75 * 10**9  # By estimate, the system and the libraries leave this much of it.
COMPRESSED_SHARE = 0.75  # Checkpoints are compressed, which seldom saves more than a quarter.
USUAL_STATE_BYTES = 8  # A user's optimizer is taken to keep two moments in float32 for each weight.
REFUSALS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG)


def check_writable(root: str) -> None:
    """Write a file to the store, and delete it."""
    probe = store.join(root, f".probe-{uuid.uuid4().hex}")
    try:
        store.write_bytes(probe, b"")
        store.remove(probe)
    except Exception as error:
        if not _is_refusal(error):
            raise
        remedy = "Choose another folder"
        if not store.is_local(root):
            remedy = (
                "Check that the bucket exists, and that the account of `gcloud auth application-default login` has "
                "roles/storage.objectAdmin on it"
            )
        raise BadInput(f"store: cannot write to {root} ({type(error).__name__}: {error}). {remedy}") from None


def _is_refusal(error: Exception) -> bool:
    if isinstance(error, FileNotFoundError) or getattr(error, "errno", None) in REFUSALS:
        return True
    return getattr(error, "code", None) == 401 or "Forbidden" in str(error)  # gcsfs gives a 403 no type or code.


def check_room(job: RunJob, pinned: Pinned) -> None:
    """Refuse a train or evaluate job that is still to do, and would fill a disk."""
    if job.finished() is not None:
        return
    _check_slice_disk(job)
    if isinstance(job, TrainJob) and store.is_local(job.recipe.store):
        _check_store_disk(job, pinned)


def least_export_bytes(pinned: Pinned) -> int:
    """Return the model's size in 16 bits."""
    return 2 * count_weights(weight_specs(architecture(read_config(pinned.model.uri("config.json")))))


def _check_slice_disk(job: RunJob) -> None:
    """A slice that is yet to be created cannot be asked. Other hosts look at their own disks when a job starts."""
    compute = check_target(job.recipe)
    if compute.target != "tpu" or "PODTUNE_CACHE" in compute.env:
        return
    needed = sum(size for folder in job.prepared_folders() for size in store.files(folder).values())
    if needed > SLICE_FREE_BYTES:
        raise BadInput(
            f"data: the prepared data takes {disk.size_text(needed)}, and each host keeps a copy. A Cloud TPU host has "
            f"about {disk.size_text(SLICE_FREE_BYTES)} free of {disk.size_text(SLICE_DISK_BYTES)}. Use less data, or a "
            "TPU with a disk attached: compute.target: ssh, with PODTUNE_CACHE in compute.env on that disk"
        )


def _check_store_disk(job: RunJob, pinned: Pinned) -> None:
    """Refuse only what is sure to fail. The figures leave out LoRA's small checkpoints, and an export in float32."""
    recipe = job.recipe
    specs = weight_specs(architecture(for_images(read_config(pinned.model.uri("config.json")), job.has_images)))
    export = least_export_bytes(pinned)
    trained = {name: spec for name, spec in specs.items() if recipe.model.vision == "trained" or not is_vision(name)}
    weights = 0 if recipe.model.lora else count_weights(trained)
    state_bytes = recipe.train.optimizer_facts.state_bytes
    least = COMPRESSED_SHARE * (4 + (state_bytes or 0)) * weights + export
    checkpoint = (4 + (USUAL_STATE_BYTES if state_bytes is None else state_bytes)) * weights
    free = disk.free_bytes(recipe.store)
    has = f"the disk that holds {recipe.store} has {disk.size_text(free)} free"
    if free < least:
        raise BadInput(f"store: {has}, and a checkpoint and the export need at least {disk.size_text(least)}")
    kept = recipe.train.keep_checkpoints
    held = sum(store.files(store.join(job.run_dir, "checkpoints")).values())
    most = kept * checkpoint + max(checkpoint, export) - held  # An old checkpoint goes once the new one is whole.
    if free < most:
        need = f"{kept} kept checkpoint(s) and the export may need {disk.size_text(most)}"
        warn(f"The run may fill its store: {has}, and {need}.", get_run_logger())
