"""Deciding which tensors go into which safetensors file, and which host writes it."""

import json
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from huggingface_hub import split_state_dict_into_shards_factory

from tpu_engine.models.families import Config, Tensor, fused_tensors, loaded_name, tensor_table
from tpu_engine.models.setup import Weights
from tpu_engine.storage.model_files import SINGLE
from tpu_engine.weights.files.carried_tower import names_in_files
from tpu_engine.weights.files.read import READABLE_DTYPES, StoredTensor, numpy_dtype
from tpu_engine.weights.files.source_format import SourceFormat

LEAST_SHARED_BYTES = 2**22  # A smaller model gains nothing from a file for each host.


class SideBySide(NamedTuple):
    """These matrices are saved transposed, as the columns of one."""

    tensors: list[Tensor]


class SavedTensor(NamedTuple):
    """A saved tensor is one entry of a file that is to be written, with the places that its values come from."""

    name: str
    parts: Sequence[Tensor | SideBySide | StoredTensor]  # Only fused experts have several, of equal sizes, end to end.
    dtype: np.dtype
    shape: tuple[int, ...]  # This is the shape in the file, after any transposition.

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class TensorFile(NamedTuple):
    """A tensor file is a safetensors file that is to be written, by the process whose index is `host`."""

    name: str
    tensors: list[SavedTensor]  # They are in the file's order.
    host: int

    @classmethod
    def of(cls, name: str, tensors: list[SavedTensor], host: int) -> "TensorFile":
        """Describe a file, with its tensors in the order in which the safetensors library puts them."""
        return cls(name, sorted(tensors, key=lambda tensor: (-tensor.dtype.itemsize, tensor.name)), host)

    @property
    def size(self) -> int:
        return len(self.header()) + sum(tensor.size for tensor in self.tensors)

    def header(self) -> bytes:
        """Make the bytes that come before the first tensor. The library cannot without every tensor in memory."""
        type_names = {numpy_dtype(name): name for name in READABLE_DTYPES}
        entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
        start = 0
        for tensor in self.tensors:
            offsets = [start, start + tensor.size]
            entries[tensor.name] = {"dtype": type_names[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
            start += tensor.size
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text


def saved_tensors(table: dict[str, Tensor], weights: Weights) -> list[SavedTensor]:
    tensors = []
    for name, source in table.items():
        weight = weights[source.weight]
        shape = weight.shape[len(source.at) :]
        tensors.append(SavedTensor(name, [source], weight.dtype, shape[::-1] if source.transposed else shape))
    return tensors


def carried_tensors(carried: dict[str, StoredTensor]) -> list[SavedTensor]:
    return [SavedTensor(name, [x], numpy_dtype(x.dtype), x.shape) for name, x in carried.items()]


def model_tensors(config: Config, weights: Weights, source_format: SourceFormat) -> list[SavedTensor]:
    """List all of an export's tensors, named and fused as the source's are."""
    table = tensor_table(config)
    fused_experts = []
    if source_format.has_fused_experts:
        for name, fused in fused_tensors(config).items():
            parts = [table.pop(part) for part in fused.parts]
            tensor = SavedTensor(name, parts, weights[parts[0].weight].dtype, fused.shape)
            if name.rpartition(".")[2] in source_format.transposed_experts:
                each = len(parts) // fused.shape[0]
                experts = [SideBySide(parts[first : first + each]) for first in range(0, len(parts), each)]
                tensor = tensor._replace(parts=experts, shape=fused.transposed_shape)
            fused_experts.append(tensor)
    tensors = saved_tensors(table, weights) + fused_experts
    if source_format.has_loaded_names:
        tensors = [tensor._replace(name=loaded_name(config, tensor.name)) for tensor in tensors]
    in_files = names_in_files(config, source_format.carried)
    tensors = [tensor._replace(name=in_files.get(tensor.name, tensor.name)) for tensor in tensors]
    of_tower = set(in_files.values())
    return tensors + carried_tensors({name: x for name, x in source_format.carried.items() if name not in of_tower})


def as_bytes(array: np.ndarray) -> memoryview:
    return array.ravel().view(np.uint8).data


def plan_files(tensors: list[SavedTensor], most_bytes: int, hosts: int) -> list[TensorFile]:
    """Share a model's tensors out among files of up to `most_bytes`, so that each host writes about as much."""
    is_shared = sum(tensor.size for tensor in tensors) >= LEAST_SHARED_BYTES
    shares = _equal_shares(tensors, hosts) if is_shared else [tensors]
    files = [(host, group) for host, share in enumerate(shares) if share for group in _split(share, most_bytes)]
    if len(files) == 1:
        return [TensorFile.of(SINGLE, tensors, 0)]
    return [
        TensorFile.of(f"model-{number:05d}-of-{len(files):05d}.safetensors", group, host)
        for number, (host, group) in enumerate(files, 1)
    ]


def index_of(files: list[TensorFile]) -> dict[str, object]:
    """Make the content of model.safetensors.index.json."""
    total_size = sum(tensor.size for file in files for tensor in file.tensors)
    weight_map = {tensor.name: file.name for file in files for tensor in file.tensors}
    return {"metadata": {"total_size": total_size}, "weight_map": weight_map}


def _equal_shares(tensors: list[SavedTensor], hosts: int) -> list[list[SavedTensor]]:
    """Give each tensor, from the largest down, to the host that has least. A share keeps the tensors' order."""
    loads = [0] * hosts
    host_of = {}
    for tensor in sorted(tensors, key=lambda tensor: -tensor.size):
        host = loads.index(min(loads))
        host_of[tensor.name] = host
        loads[host] += tensor.size
    return [[tensor for tensor in tensors if host_of[tensor.name] == host] for host in range(hosts)]


def _split(tensors: list[SavedTensor], most_bytes: int) -> list[list[SavedTensor]]:
    by_name = {tensor.name: tensor for tensor in tensors}
    shards = split_state_dict_into_shards_factory(
        by_name,
        get_storage_size=lambda tensor: tensor.size,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=most_bytes,
    )
    return [[by_name[name] for name in names] for names in shards.filename_to_tensors.values()]
