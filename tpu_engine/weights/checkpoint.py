"""A Hugging Face checkpoint as our weights, checked against its config."""

import math
from typing import NamedTuple

import numpy as np

from tpu_engine.errors import BadInput
from tpu_engine.hub import PinnedModel
from tpu_engine.models.architecture import weight_specs
from tpu_engine.models.families import Config, architecture, family, loaded_name, module_names, tensor_table
from tpu_engine.weights.tensor_files import DTYPES, Stored, read_header, read_pickle


class Weight(NamedTuple):
    """One of our weights, as the tensors that fill it."""

    shape: tuple[int, ...]
    parts: dict[tuple[int, ...], Stored]

    @property
    def dtype(self) -> np.dtype:
        kinds = {part.dtype for part in self.parts.values()}
        return np.dtype(DTYPES[kinds.pop()] if kinds in ({"F16"}, {"BF16"}) else np.float32)


def open_checkpoint(model: PinnedModel, config: Config) -> dict[str, Weight]:
    stored: dict[str, Stored] = {}
    for file in model.weight_files():
        stored |= (read_pickle if file.endswith(".bin") else read_header)(model.uri(file))

    def take(name: str) -> Stored | None:
        # A checkpoint saved from the base model lacks the first part of each name.
        loaded = loaded_name(config, name)
        spellings = (name, loaded, name.partition(".")[2], loaded.partition(".")[2])
        return next((stored.pop(spelling) for spelling in spellings if spelling in stored), None)

    arch, modules = architecture(config), module_names(config)
    # Tied tensors are saved under any or all of their names.
    tied = [modules["embed"], *family(config).copies, *[modules["head"]] * arch.tied]
    copies = {name: tensor for name in tied if (tensor := take(f"{name}.weight"))}
    embedding = next(iter(copies.values()), None)

    weights = {name: Weight(spec.shape, {}) for name, spec in weight_specs(arch).items()}
    for name, (weight, index, transposed) in tensor_table(config).items():
        tensor = embedding if weight == "embed.weight" else take(name)
        if arch.encoder and weight == "head.weight":  # transformers 5 ties the head of any T5 that it makes.
            tensor = tensor or embedding
        if tensor is None:
            raise BadInput(f"{model.source} has no tensor {name}, which its config.json implies")
        if tensor.dtype not in DTYPES:
            raise BadInput(f"{tensor.uri}: {name} is {tensor.dtype}; quantized checkpoints are not supported")
        if tensor.shape != (shape := weights[weight].shape[len(index) :][:: -1 if transposed else 1]):
            raise BadInput(f"{tensor.uri}: {name} has shape {tensor.shape}, and config.json implies {shape}")
        weights[weight].parts[index] = tensor.transpose() if transposed else tensor
    for name, copy in list(copies.items())[1:]:
        if copy.dtype not in DTYPES or not np.array_equal(copy.read(), weights["embed.weight"].parts[()].read()):
            raise BadInput(f"{model.source}: {name}.weight differs from the embedding, despite tie_word_embeddings")
    if extra := [name for name in stored if not name.endswith(family(config).buffers)]:
        raise BadInput(f"{model.source} has a tensor {extra[0]}, which its config.json does not imply")
    return weights


def main_dtype(weights: dict[str, Weight]) -> str:
    return max(weights.values(), key=lambda weight: math.prod(weight.shape)).dtype.name
