"""Writing weights as transformers and PEFT read them. Every process calls these, and each writes its own files."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from tpu_engine.hardware.sharding import constrain, on_first_process
from tpu_engine.models.families import Tensor
from tpu_engine.models.offloaded import part_at
from tpu_engine.models.setup import Weights
from tpu_engine.protocol.events import LogEvent, emit
from tpu_engine.protocol.progress import Progress
from tpu_engine.storage import store
from tpu_engine.storage.export_journal import ExportJournal
from tpu_engine.storage.model_files import INDEX
from tpu_engine.storage.streaming import PARTS_SUFFIX, write_stream
from tpu_engine.weights.checksum import checksum
from tpu_engine.weights.files.read import StoredTensor
from tpu_engine.weights.files.shards import (
    SideBySide,
    TensorFile,
    as_bytes,
    index_of,
    model_tensors,
    plan_files,
    saved_tensors,
)
from tpu_engine.weights.files.source_format import SourceFormat
from tpu_engine.weights.loading import AbstractWeights
from tpu_engine.weights.sharded_model import ShardedModel

ROUND_BYTES = 2**26  # A host takes this much from the devices at a time, unless the largest tensor is more.


class _Part(NamedTuple):
    """A part is what is taken at once from the devices, or from the converted model."""

    source: Tensor | SideBySide | StoredTensor
    size: int


class DeviceWeights:
    """These weights lie on the devices, and the hosts take them from there a tensor at a time."""

    def __init__(self, weights: Weights, mesh: Mesh) -> None:
        self.weights = weights
        self.mesh = mesh

    def as_saved(self) -> AbstractWeights:
        """Describe the shapes and the types that the weights will have in the files."""
        return self.weights

    def fetch(self, name: str, index: tuple[int, ...], host: int) -> Callable[[], np.ndarray] | None:
        """Bring one tensor to `host`, which gets a function that gives it. Every process calls this."""
        arrays = []
        for array in self._arrays_of(name):
            whole = gather(array, index, self.mesh).block_until_ready()
            if host == jax.process_index():
                arrays.append(np.asarray(whole))
            del whole  # Otherwise a device would hold two tensors.
        return partial(self._as_tensor, arrays) if arrays else None

    def _arrays_of(self, name: str) -> list[jax.Array]:
        return [self.weights[name]]

    def _as_tensor(self, arrays: list[np.ndarray]) -> np.ndarray:
        return arrays[0]


def write_model(
    model: ShardedModel,
    device_weights: DeviceWeights,
    source_format: SourceFormat,
    folder: str,
    journal: ExportJournal | None = None,
) -> None:
    """Write the weights as safetensors files of up to `export.shard_gb`.

    With a journal, the files that an earlier try made of the same weights are kept, and all else in `folder` goes.
    """
    tensors = model_tensors(model.config, device_weights.as_saved(), source_format)
    files = plan_files(tensors, int(model.recipe.export.shard_gb * 1e9), jax.process_count())
    weights_sum = checksum(device_weights.weights)
    made_from = {file.name: store.digest([weights_sum, file.header().decode("latin-1")]) for file in files}
    missing = _keep_finished(files, made_from, folder, journal) if journal else files
    for name, sha256 in _write_files(missing, device_weights, folder, "writing the model"):
        if journal:
            journal.note(store.join(folder, name), made_from[name], sha256)
    if len(files) > 1:
        on_first_process(lambda: store.write_json(store.join(folder, INDEX), index_of(files)))


def write_file(uri: str, table: dict[str, Tensor], weights: Weights, mesh: Mesh) -> str | None:
    """Process 0 writes the tensors as one file, and gets its sha256."""
    folder, _, name = uri.rpartition("/")
    file = TensorFile.of(name, saved_tensors(table, weights), host=0)
    return dict(_write_files([file], DeviceWeights(weights, mesh), folder, f"writing {name}")).get(name)


def _keep_finished(
    files: list[TensorFile], made_from: dict[str, str], folder: str, journal: ExportJournal
) -> list[TensorFile]:
    """Clear the folder of all but the finished files and the parts of the others, and return those others."""

    def is_finished_here(file: TensorFile) -> bool:
        uri = store.join(folder, file.name)
        return file.host == jax.process_index() and journal.is_finished(uri, made_from[file.name])

    flags = multihost_utils.process_allgather(np.array([is_finished_here(file) for file in files])).any(axis=0)
    finished = {file.name for file, is_finished in zip(files, flags, strict=True) if is_finished}
    missing = [file for file in files if file.name not in finished]
    if finished:
        emit(LogEvent(message=f"The export resumes: {len(finished)} of {len(files)} files are written already."))

    def clear() -> None:
        store.remove(store.join(folder, "config.json"))  # It makes the folder a model, so it goes first.
        present = {path.partition("/")[0] for path in store.files(folder)}
        for name in present - finished - {file.name + PARTS_SUFFIX for file in missing}:
            store.remove(store.join(folder, name))

    on_first_process(clear)
    return missing


def _write_files(
    files: list[TensorFile], device_weights: DeviceWeights, folder: str, work: str
) -> Iterator[tuple[str, str]]:
    """Write this host's files, and yield the name and the sha256 of each once it is whole."""
    own = [file for file in files if file.host == jax.process_index()]
    progress = Progress(work, sum(file.size for file in own))
    parts = _own_parts(files, device_weights)
    for file in own:
        blocks = itertools.chain([memoryview(file.header())], itertools.islice(parts, len(_parts_of(file))))
        yield file.name, write_stream(store.join(folder, file.name), blocks, progress.advance)
    next(parts, None)  # The other hosts' last rounds need this one's shards.


def _parts_of(file: TensorFile) -> list[_Part]:
    return [_Part(source, tensor.size // len(tensor.parts)) for tensor in file.tensors for source in tensor.parts]


def _own_parts(files: list[TensorFile], device_weights: DeviceWeights) -> Iterator[memoryview]:
    """Yield the bytes of this host's tensors, in order.

    All hosts take part in gathering any tensor. So they go in rounds, in which each gets about as much as the others
    before any of them writes.
    """
    shares: list[list[_Part]] = [[] for _ in range(jax.process_count())]
    for file in files:
        shares[file.host] += _parts_of(file)
    round_bytes = max([ROUND_BYTES, *(part.size for share in shares for part in share)])
    for batches in itertools.zip_longest(*(_in_batches(share, round_bytes) for share in shares)):
        own: deque[Callable[[], memoryview]] = deque()
        for host, batch in enumerate(batches):
            for source, _ in batch or ():
                if isinstance(source, Tensor):
                    if read := device_weights.fetch(source.weight, source.at, host):
                        own.append(partial(_file_bytes, read, source.transposed))
                    del read  # Otherwise the host would hold the tensor after it is written.
                elif isinstance(source, SideBySide):
                    reads = [device_weights.fetch(each.weight, each.at, host) for each in source.tensors]
                    if host == jax.process_index():
                        own.append(partial(_file_bytes, partial(_end_to_end, reads), True))
                    del reads
                elif host == jax.process_index():
                    own.append(partial(_file_bytes, source.read, False))
        while own:
            yield own.popleft()()


def _end_to_end(reads: list[Callable[[], np.ndarray] | None]) -> np.ndarray:
    return np.concatenate([read() for read in reads if read])


def _file_bytes(read: Callable[[], np.ndarray], is_transposed: bool) -> memoryview:
    return as_bytes(read().T if is_transposed else read())


def _in_batches(parts: list[_Part], most_bytes: int) -> Iterator[list[_Part]]:
    """Group consecutive parts into batches of up to `most_bytes`."""
    batch: list[_Part] = []
    for part in parts:
        if sum(each.size for each in batch) + part.size > most_bytes:
            yield batch
            batch = []
        batch.append(part)
    yield batch


@partial(jax.jit, static_argnums=2)
def gather(weight: jax.Array, index: tuple[int, ...], mesh: Mesh) -> jax.Array:
    """Gather one tensor of a stacked weight, so that every device has it whole."""
    return constrain(part_at(weight, index), mesh)
