"""Reading a Hugging Face checkpoint a tensor at a time, from disk or gs://, after checking it against its config."""

import json
import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tpu_engine import store
from tpu_engine.errors import BadInput
from tpu_engine.hub import PinnedModel
from tpu_engine.models.architecture import weight_specs
from tpu_engine.models.families import Config, architecture, family, tensor_table

DTYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


class Stored(NamedTuple):
    """Where one tensor lies. safetensors' own reader maps whole files, and only local ones."""

    uri: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int

    def read(self) -> np.ndarray:
        return np.frombuffer(store.read_bytes(self.uri, self.start, self.end), DTYPES[self.dtype]).reshape(self.shape)


class Weight(NamedTuple):
    """One of our weights, as the tensors that fill it."""

    shape: tuple[int, ...]
    parts: dict[tuple[int, ...], Stored]

    @property
    def dtype(self) -> np.dtype:
        kinds = {part.dtype for part in self.parts.values()}
        return np.dtype(DTYPES[kinds.pop()] if kinds in ({"F16"}, {"BF16"}) else np.float32)


def read_header(uri: str) -> dict[str, Stored]:
    size = store.filesystem(uri).size(uri)
    start = 8 + int.from_bytes(store.read_bytes(uri, 0, 8), "little")
    try:
        header = json.loads(store.read_bytes(uri, 8, start) if start <= min(size, 10**8) else b"")
    except ValueError:
        raise BadInput(f"{uri} is not a safetensors file, or is cut short (is it a Git LFS pointer?)") from None
    header.pop("__metadata__", None)
    tensors = {
        name: Stored(uri, entry["dtype"], tuple(entry["shape"]), *(start + at for at in entry["data_offsets"]))
        for name, entry in header.items()
    }
    if cut := [name for name, tensor in tensors.items() if tensor.end > size]:
        raise BadInput(f"{uri} is cut short: it ends before tensor {cut[0]} does")
    return tensors


def open_checkpoint(model: PinnedModel, config: Config) -> dict[str, Weight]:
    stored = {name: tensor for file in model.weight_files() for name, tensor in read_header(model.uri(file)).items()}
    arch = architecture(config)
    weights = {name: Weight(spec.shape, {}) for name, spec in weight_specs(arch).items()}
    for name, (weight, index) in tensor_table(config).items():
        # A checkpoint saved from the base model lacks the first part of each name.
        tensor = stored.pop(name, None) or stored.pop(name.partition(".")[2], None)
        if tensor is None:
            raise BadInput(f"{model.source} has no tensor {name}, which its config.json implies")
        if tensor.dtype not in DTYPES:
            raise BadInput(f"{tensor.uri}: {name} is {tensor.dtype}; quantized checkpoints are not supported")
        if tensor.shape != (shape := weights[weight].shape[len(index) :]):
            raise BadInput(f"{tensor.uri}: {name} has shape {tensor.shape}, and config.json implies {shape}")
        weights[weight].parts[index] = tensor
    head = stored.pop(family(config).modules["head"] + ".weight", None)
    if head and not np.array_equal(head.read(), weights["embed.weight"].parts[()].read()):
        raise BadInput(f"{model.source}: tie_word_embeddings is true, but the saved head differs from the embedding")
    if extra := [name for name in stored if not name.endswith(family(config).buffers)]:
        raise BadInput(f"{model.source} has a tensor {extra[0]}, which its config.json does not imply")
    return weights


def main_dtype(weights: dict[str, Weight]) -> str:
    return max(weights.values(), key=lambda weight: math.prod(weight.shape)).dtype.name
