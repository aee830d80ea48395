"""The handlers of a run's stages use these functions to open the model, and to record that a stage is done."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from tpu_engine.errors import DamagedConversion
from tpu_engine.hardware.sharding import platform
from tpu_engine.methods.placement import open_model
from tpu_engine.planning.on_devices.device_fit import fit_to_devices
from tpu_engine.protocol.job import RunJob
from tpu_engine.recipe import Recipe
from tpu_engine.storage import records, runs, store
from tpu_engine.weights.sharded_model import ShardedModel
from tpu_engine.worker import memory


def open_run_model(job: RunJob, devices: Sequence[Any]) -> ShardedModel:
    """Place the job's converted model on the devices, with settings that fit them, and load no weights yet."""
    begin_with_model(job.recipe, job.converted)
    return fitted(job, open_model(job.recipe, job.converted, devices, job.has_images))


def fitted(job: RunJob, model: ShardedModel) -> ShardedModel:
    """Return the model with settings under which the job's programs fit the devices."""
    if platform(model.setup.mesh) == "cpu":  # It has no memory of a fixed size, and no kernel that tests have not run.
        return model
    model = fit_to_devices(job, model)
    memory.free_devices()  # The programs that were tried take room too. The compilation cache keeps them.
    return model


def begin_with_model(recipe: Recipe, converted: str) -> None:
    """Check that the converted model is whole, and keep the programs that are compiled from here on."""
    if store.sealed(converted, runs.FORMAT) is None:  # The flow looked when it began, which may be days ago.
        raise DamagedConversion(converted)
    _keep_compiled_programs(recipe.store)


def _keep_compiled_programs(root: str) -> None:
    """Turn on JAX's compilation cache. Preempted hosts lose their disks, so a remote store keeps their programs."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = str(store.cache_dir("compiled")) if store.is_local(root) else store.join(root, "compiled")
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        if not store.is_local(root):  # XLA keeps a GPU's tuning on disks only, and would make a folder named `gs:`.
            jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


def record_done(job: RunJob, folder: str, result: Mapping[str, object], **details: Any) -> None:
    """Note that the job's stage is done."""
    if jax.process_index() == 0:
        record = records.StageRecord(inputs=store.digest(job.key()), result=dict(result), **details)
        records.save_record(folder, job.stage, record)
