"""Compiling the step that training runs, for a TPU that is not here."""

import os
import re
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

from tpu_engine.data.rows import Rows
from tpu_engine.hardware.sharding import make_mesh, round_up, sharding, shards
from tpu_engine.methods.batches import pass_shape
from tpu_engine.methods.method import objective_for
from tpu_engine.methods.placement import place_model
from tpu_engine.models import sampler
from tpu_engine.planning.estimate import GIB, StepLayout, Workload
from tpu_engine.planning.slice_types import SliceType
from tpu_engine.training.step import abstract_state, train_step
from tpu_engine.weights.sharded_model import ShardedModel

# The compiler refuses a program that does not fit, and says by how much in one of these ways.
REFUSALS = (r"Used ([\d.]+)([MGT]) of [\d.]+G hbm", r"required for HLO temporaries \(([\d.]+)([MGT])\)")
GIB_A_UNIT = {"M": 1 / 1024, "G": 1, "T": 1024}


def described_devices(tpu: SliceType) -> list[Any]:
    """Devices that can be compiled for, and cannot run anything."""
    _set_libtpu_environment(tpu)
    options: dict[str, object] = {}
    if tpu.chip.dimensions == 3:
        options["chip_config_name"] = "megacore"
    if tpu.chips == 1:
        options["chips_per_host_bounds"] = (1, 1, 1)
    name = f"{tpu.generation}:{'x'.join(map(str, tpu.topology))}"
    return topologies.get_topology_desc(name, "tpu", **options).devices


def _set_libtpu_environment(tpu: SliceType) -> None:
    """Tells libtpu what it would otherwise ask a metadata server."""
    accelerator_type = tpu.name.replace("v5e", "v5litepod")
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost", TPU_ACCELERATOR_TYPE=accelerator_type)
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")  # No chip is opened, so plans need not take turns.


def model_for(work: Workload, layout: StepLayout) -> ShardedModel:
    train = work.recipe.train.model_copy(update={"accumulation": layout.accumulation})
    mesh = make_mesh(layout.mesh, described_devices(work.tpu))
    model = place_model(mesh, work.recipe.model_copy(update={"train": train}), work.config)
    return replace(model, setup=replace(model.setup, remat=layout.remat))


def lower_step(work: Workload, model: ShardedModel, rows: Rows | None = None) -> jax.stages.Lowered:
    """The training step, ready to compile. `rows` gives the columns that only some data has, such as images."""
    objective = objective_for(work.recipe)
    mesh = model.setup.mesh
    train = model.recipe.train
    count, width = pass_shape(work.rows, work.width, train, model.setup)
    one_row = {name: np.zeros((1, width), np.int32) for name in ("ids", "positions", "segments", "branches")}
    one_row["supervised"] = np.zeros((1, width), bool)
    if rows:
        one_row |= rows.take([-1], width)
    one_row |= {name: np.zeros((1, width), np.float32) for name in objective.extra_columns}
    batch = {}
    for name, column in one_row.items():
        shape = (train.passes, count, *column.shape[1:])
        batch[name] = jax.ShapeDtypeStruct(
            shape, column.dtype, sharding=sharding(mesh, shape, (None, "batch", "length"))
        )
    rate = _replicated(model, (), "float32")
    seed = _replicated(model, (), "int32")
    number = _replicated(model, (), "int32")
    return train_step(model, objective).lower(
        abstract_state(model, objective), model.frozen(), batch, rate, seed, number
    )


def peak_gib(work: Workload, layout: StepLayout, rows: Rows | None) -> float:
    """A chip's peak HBM, with the models that stay beside the step."""
    model = model_for(work, layout)
    peak = _compiled_peak_gib(lower_step(work, model, rows))
    if sampling := objective_for(work.recipe).sampling(work.recipe, (0,)):
        sampling_peak = _compiled_peak_gib(_lower_sampler(work, model, sampling, rows))
        peak = max(peak, sampling_peak + work.memory(layout).optimizer)
    return peak + work.resident * jax.numpy.dtype(model.setup.dtype).itemsize / layout.weight_shards / GIB


def _lower_sampler(
    work: Workload, model: ShardedModel, sampling: sampler.Sampling, rows: Rows | None
) -> jax.stages.Lowered:
    data = work.recipe.data
    count = round_up(work.rows, shards(model.setup.mesh, "batch"))
    width = sampler.prompt_width(rows.width if rows else data.max_length - data.completion_length, model.setup)
    ids = _replicated(model, (count, width), "int32")
    lengths = _replicated(model, (count,), "int32")
    seed = _replicated(model, (2,), "uint32")
    streams = _replicated(model, (count * sampling.group,), "uint32")
    return sampler.sample.lower(model.setup, sampling, model.frozen() | model.trained(), ids, lengths, seed, streams)


def _replicated(model: ShardedModel, shape: tuple[int, ...], dtype: str) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(model.setup.mesh))


def _compiled_peak_gib(lowered: Any) -> float:
    try:
        return lowered.compile().memory_analysis().peak_memory_in_bytes / GIB
    except jax.errors.JaxRuntimeError as error:
        if found := re.search("|".join(REFUSALS), str(error)):
            amount, unit = filter(None, found.groups())
            return float(amount) * GIB_A_UNIT[unit]
        raise
