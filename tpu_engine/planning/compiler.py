"""Compiling the step that training runs, for a TPU that is not here."""

import os
import re
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

from tpu_engine import sampler
from tpu_engine.data.rows import Rows
from tpu_engine.model import Model
from tpu_engine.objectives import objective_for
from tpu_engine.planning.estimate import GIB, Layout, Work
from tpu_engine.planning.slice_types import Slice
from tpu_engine.sharding import make_mesh, sharding, shards
from tpu_engine.training.batches import pass_shape
from tpu_engine.training.step import abstract_state, train_step


def described_devices(tpu: Slice) -> list[Any]:
    kind = tpu.name.replace("v5e", "v5litepod")
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost", TPU_ACCELERATOR_TYPE=kind)
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")  # No chip is opened, so plans need not take turns.
    options: dict[str, Any] = {"chip_config_name": "megacore"} if tpu.chip.dimensions == 3 else {}
    options |= {"chips_per_host_bounds": (1, 1, 1)} if tpu.chips == 1 else {}
    name = f"{tpu.generation}:{'x'.join(map(str, tpu.topology))}"
    return topologies.get_topology_desc(name, "tpu", **options).devices


def model_for(work: Work, layout: Layout) -> Model:
    train = work.recipe.train.model_copy(update={"accumulation": layout.accumulation})
    mesh = make_mesh(layout.mesh, described_devices(work.tpu))
    model = Model.on(mesh, work.recipe.model_copy(update={"train": train}), work.config)
    return replace(model, setup=replace(model.setup, remat=layout.remat))


def lower_step(work: Work, model: Model, rows: Rows | None = None) -> Any:
    objective, mesh, train = objective_for(work.recipe), model.setup.mesh, model.recipe.train
    count, width = pass_shape(work.rows, work.width, train, model.setup)
    columns = {name: np.zeros((1, width), np.int32) for name in ("ids", "positions", "segments", "branches")}
    columns |= {"supervised": np.zeros((1, width), bool)} | (rows.take([-1], width) if rows else {})
    columns |= {name: np.zeros((1, width), np.float32) for name in objective.extra_columns}
    shapes = {name: (train.passes, count, *x.shape[1:]) for name, x in columns.items()}
    batch = {
        name: jax.ShapeDtypeStruct(
            shape, columns[name].dtype, sharding=sharding(mesh, shape, (None, "batch", "length"))
        )
        for name, shape in shapes.items()
    }
    scalars = (jax.ShapeDtypeStruct((), kind, sharding=sharding(mesh)) for kind in ("float32", "int32", "int32"))
    return train_step(model, objective).lower(abstract_state(model, objective), model.frozen(), batch, *scalars)


def peak_gib(work: Work, layout: Layout, rows: Rows | None) -> float:
    """A chip's peak HBM, with the models that stay beside the step."""
    model = model_for(work, layout)
    peak, parts = _peak(lower_step(work, model, rows)), layout.fsdp * layout.tp * layout.sp
    if work.recipe.method == "grpo":
        peak = max(peak, _peak(_lower_rollout(work, model, rows)) + work.memory(layout)["optimizer"])
    return peak + work.resident * jax.numpy.dtype(model.setup.dtype).itemsize / parts / GIB


def _lower_rollout(work: Work, model: Model, rows: Rows | None) -> Any:
    data, mesh = work.recipe.data, model.setup.mesh
    sampling = sampler.Sampling.for_grpo(work.recipe, (0,))
    count = work.rows + -work.rows % shards(mesh, "batch")
    width = sampler.prompt_width(rows.width if rows else data.max_length - data.completion_length, model.setup)
    inputs = [((count, width), "int32"), ((count,), "int32"), ((2,), "uint32"), ((count * sampling.group,), "uint32")]
    arrays = (jax.ShapeDtypeStruct(*x, sharding=sharding(mesh)) for x in inputs)
    return sampler.sample.lower(model.setup, sampling, model.frozen() | model.trained(), *arrays)


def _peak(lowered: Any) -> float:
    try:
        return lowered.compile().memory_analysis().peak_memory_in_bytes / GIB
    except jax.errors.JaxRuntimeError as error:
        # The compiler refuses a program that does not fit, and says by how much.
        if found := re.search(
            r"Used ([\d.]+)([MGT]) of [\d.]+G hbm|required for HLO temporaries \(([\d.]+)([MGT])\)", str(error)
        ):
            amount, unit = filter(None, found.groups())
            return float(amount) * 1024 ** ("MGT".index(unit) - 1)
        raise
