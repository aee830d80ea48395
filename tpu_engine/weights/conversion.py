"""The convert stage: a Hugging Face checkpoint to Orbax, with one tensor in memory at a time."""

import math
from collections.abc import Sequence
from typing import Any

import orbax.checkpoint as ocp
import tensorstore as ts

from tpu_engine.models.config import read_config
from tpu_engine.models.families import architecture
from tpu_engine.models.shapes import Spec
from tpu_engine.models.weight_specs import weight_specs
from tpu_engine.storage import runs, store
from tpu_engine.storage.model_files import PinnedModel
from tpu_engine.weights.hf_checkpoint import Weight, main_dtype, open_checkpoint


class _LazyWeight:
    """A leaf that stands for a weight until its turn to be written."""

    def __init__(self, weight: Weight, spec: Spec) -> None:
        self.weight = weight
        self.spec = spec
        self.shape = weight.shape
        self.dtype = weight.dtype

    def chunks(self) -> list[int]:
        """The shape of a stored chunk: a layer at most, cut as FSDP shards it, so that a device reads little else."""
        stacked = len(next(iter(self.weight.parts)))
        chunks = [1] * stacked + list(self.shape[stacked:])
        if "embed" in self.spec.axes:
            axis = self.spec.axes.index("embed")
            while chunks[axis] % 2 == 0 and math.prod(chunks) > 2**21:
                chunks[axis] //= 2
        return chunks


class _StreamingHandler(ocp.type_handlers.NumpyHandler):
    """Writes a weight a tensor at a time. Orbax's handlers want it whole, and one can be a quarter of the model."""

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> Sequence[Any]:
        for value, info in zip(values, infos, strict=True):
            await info.await_path_creation()
            spec = ocp.type_handlers.get_json_tspec_write(info, False, value.shape, tuple(value.chunks()), value.dtype)
            spec["metadata"] |= {"chunks": value.chunks(), "compressor": None}  # Weights barely compress.
            array = await ts.open(spec, create=True)
            for index, part in value.weight.parts.items():
                await array[index].write(part.read().astype(value.dtype, copy=False))
        return []


def convert(model: PinnedModel, folder: str) -> dict[str, Any]:
    """Converts the model into `folder`, unless it is there already, and returns its manifest."""
    if record := store.sealed(folder, runs.FORMAT):
        return record
    config = read_config(model.uri("config.json"))
    weights = open_checkpoint(model, config) if model.has_weights else {}
    store.remove(folder)
    for name in model.side_files():
        store.write_bytes(store.join(folder, "source", name), store.read_bytes(model.uri(name)))
    if weights:
        _write_weights(weights, weight_specs(architecture(config)), store.join(folder, "weights"))
    manifest = {
        "config": config,
        "dtype": main_dtype(weights) if weights else "float32",
        "dtypes": {name: weight.dtype.name for name, weight in weights.items()},
    }
    return store.seal(folder, manifest, runs.FORMAT)


def _write_weights(weights: dict[str, Weight], specs: dict[str, Spec], folder: str) -> None:
    registry = ocp.type_handlers.create_type_handler_registry((_LazyWeight, _StreamingHandler()))
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=False, type_handler_registry=registry)
    tree = {name: _LazyWeight(weight, specs[name]) for name, weight in weights.items()}
    ocp.Checkpointer(handler).save(folder, args=ocp.args.PyTreeSave(tree))
