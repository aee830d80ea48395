"""Matching the tensors of a Hugging Face checkpoint to our weights, and checking them against its config."""

import math
import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tpu_engine.errors import BadInput
from tpu_engine.models.families import (
    Config,
    architecture,
    family,
    for_images,
    fused_tensors,
    is_for_images,
    loaded_name,
    module_names,
    tensor_table,
)
from tpu_engine.models.spec.config import read_config
from tpu_engine.models.spec.lora import factor_specs
from tpu_engine.models.spec.shapes import Spec
from tpu_engine.models.spec.weight_specs import weight_specs
from tpu_engine.storage.model_files import PinnedModel
from tpu_engine.weights.convert.weight_edits import edited
from tpu_engine.weights.files.carried_tower import tower_weights
from tpu_engine.weights.files.dequantize import dequantized
from tpu_engine.weights.files.read import DTYPES, READABLE_DTYPES, StoredTensor, Weight, check_tensor, read_tensors
from tpu_engine.weights.files.source_format import SourceFormat


class CheckpointTensors:
    """These are the tensors of a checkpoint that no weight has taken yet."""

    def __init__(self, model: PinnedModel, config: Config) -> None:
        self.source = model.source
        self.config = config
        in_files: dict[str, StoredTensor] = {}
        for file in model.weight_files():
            in_files |= read_tensors(model.uri(file))
        self.by_name = dequantized(in_files, config)
        self.has_loaded_names = False  # The files may name tensors as transformers does once it has loaded them.
        self.has_fused_experts = False
        self.transposed_experts: set[str] = set()
        self._split_experts()

    def take(self, name: str) -> StoredTensor | None:
        """Remove and return a tensor, under whichever spelling of its name the files have it."""
        loaded = loaded_name(self.config, name)
        # A checkpoint saved from the base model lacks the first part of each name.
        for spelling in (name, loaded, name.partition(".")[2], loaded.partition(".")[2]):
            if spelling in self.by_name:
                if spelling == loaded and loaded != name:
                    self.has_loaded_names = True
                return self.by_name.pop(spelling)
        return None

    def take_carried(self) -> dict[str, StoredTensor]:
        """Return the tensors that are left over and that an export carries over. Any other leftover is refused."""
        entry = family(self.config)
        mark = entry.draft_tensor
        drafts = tuple(name.removesuffix(mark) for name in self.by_name if name.endswith(mark)) if mark else ()
        carried = {}
        for name, tensor in self.by_name.items():
            if name.endswith(entry.buffers):
                continue
            if not name.startswith(drafts) and not any(re.search(pattern, name) for pattern in entry.carried):
                raise BadInput(f"{self.source} has a tensor {name}, which its config.json does not imply")
            if tensor.dtype not in READABLE_DTYPES:
                raise BadInput(f"{tensor.uri}: {name} is {tensor.dtype}, which cannot be carried over to an export")
            carried[name] = tensor
        return carried

    def _split_experts(self) -> None:
        """Replace each tensor that fuses several experts by a tensor for each projection of each expert."""
        for name, fused in fused_tensors(self.config).items():
            tensor = self.take(name)
            if tensor is None:
                continue
            self.has_fused_experts = True
            is_transposed = family(self.config).may_transpose_fused and tensor.shape != fused.shape
            if is_transposed:
                self.transposed_experts.add(name.rpartition(".")[2])
            check_tensor(name, tensor, fused.transposed_shape if is_transposed else fused.shape)
            each = len(fused.parts) // fused.shape[0]
            size = fused.shape[1] // each
            for number, part in enumerate(fused.parts):
                expert, place = divmod(number, each)
                rows = range(place * size, (place + 1) * size)
                self.by_name[part] = tensor.inner_columns(expert, rows) if is_transposed else tensor.inner(expert, rows)


class OpenedCheckpoint(NamedTuple):
    weights: dict[str, Weight]
    source_format: SourceFormat


def open_checkpoint(model: PinnedModel, config: Config, *, headers_only: bool = False) -> dict[str, Weight]:
    """Find each weight's tensors, and refuse a checkpoint with any missing, misshapen or left over.

    It reads no tensor but the copies of a tied embedding, to compare them, and with `headers_only` not those. The
    model's adapter and new tokens are applied to a tensor when it is read.
    """
    return open_with_format(model, config, headers_only=headers_only).weights


def open_with_format(model: PinnedModel, config: Config, *, headers_only: bool = False) -> OpenedCheckpoint:
    """Do what `open_checkpoint` does, and also return how the files name and group their tensors."""
    if is_for_images(config):
        weights, source_format = open_with_format(model, for_images(config, False), headers_only=headers_only)
        return OpenedCheckpoint(weights | tower_weights(config, source_format.carried), source_format)
    if model.stored_config is None:
        return _open_as_stored(model, config, headers_only)
    stored = _open_as_stored(model, read_config(model.stored_config), headers_only)
    weights, carried = edited(stored.weights, stored.source_format.carried, model, config)
    return OpenedCheckpoint(weights, replace(stored.source_format, carried=carried))


def peek(model: PinnedModel) -> dict[str, Weight]:
    """Open the model's weights in order to read a few of their rows. Files on the Hub stay there."""
    return open_checkpoint(replace(model, by_ranges=True), read_config(model.uri("config.json")), headers_only=True)


def peek_base(model: PinnedModel) -> dict[str, Weight]:
    """Open the weights as `peek` does, but as they are stored, without the model's adapter and new tokens."""
    config = read_config(model.stored_config or model.uri("config.json"))
    return _open_as_stored(replace(model, by_ranges=True), config, headers_only=True).weights


def stored_specs(config: Config, weights: dict[str, Weight]) -> dict[str, Spec]:
    """Describe the weights that `open_checkpoint` found, with LoRA's factors if an adapter goes on training."""
    arch = architecture(config)
    factors = factor_specs(arch)
    adapted = {name: Spec(weight.shape, factors[name].axes) for name, weight in weights.items() if name in factors}
    return weight_specs(arch) | adapted


def embedding_copies(model: PinnedModel, config: Config) -> list[StoredTensor]:
    """List the tensors that should all equal the embedding."""
    return list(_take_embeddings(CheckpointTensors(model, config), config).values())


def _open_as_stored(model: PinnedModel, config: Config, headers_only: bool) -> OpenedCheckpoint:
    arch = architecture(config)
    unclaimed = CheckpointTensors(model, config)
    embeddings = _take_embeddings(unclaimed, config)
    embedding = next(iter(embeddings.values()), None)

    weights = {name: Weight(spec.shape, {}) for name, spec in weight_specs(arch).items()}
    for name, (weight, index, transposed) in tensor_table(config).items():
        tensor = embedding if weight == "embed.weight" else unclaimed.take(name)
        if arch.encoder and weight == "head.weight":  # transformers 5 ties the head of any T5 that it makes.
            tensor = tensor or embedding
        if tensor is None:
            raise BadInput(f"{model.source} has no tensor {name}, which its config.json implies")
        shape = weights[weight].shape[len(index) :]
        check_tensor(name, tensor, shape[::-1] if transposed else shape)
        weights[weight].parts[index] = tensor.transpose() if transposed else tensor

    copies = [] if headers_only else list(embeddings.items())[1:]
    for name, copy in copies:
        if copy.dtype not in DTYPES or not np.array_equal(copy.read(), weights["embed.weight"].parts[()].read()):
            problem = f"{model.source}: {name}.weight differs from the embedding, despite tie_word_embeddings"
            remedy = "" if arch.encoder else "; set `model.config: {tie_word_embeddings: false}`"
            raise BadInput(problem + remedy)
    source_format = SourceFormat(
        has_loaded_names=unclaimed.has_loaded_names,
        has_fused_experts=unclaimed.has_fused_experts,
        carried=unclaimed.take_carried(),
        transposed_experts=sorted(unclaimed.transposed_experts),
    )
    return OpenedCheckpoint(weights, source_format)


def _take_embeddings(unclaimed: CheckpointTensors, config: Config) -> dict[str, StoredTensor]:
    """Take every copy of the embedding, by its module. Tied tensors are saved under any or all of their names."""
    modules = module_names(config)
    names = [modules["embed"], *family(config).copies]
    if architecture(config).tied:
        names.append(modules["head"])
    tensors = {name: unclaimed.take(f"{name}.weight") for name in names}
    return {name: tensor for name, tensor in tensors.items() if tensor}


def main_dtype(weights: dict[str, Weight]) -> str:
    """Name the type that the largest weight has in the source's own files."""
    largest = max(weights.values(), key=lambda weight: math.prod(weight.shape))
    return largest.source_dtype or largest.dtype.name
