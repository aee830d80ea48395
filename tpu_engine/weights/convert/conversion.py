"""Converting a Hugging Face checkpoint to Orbax. The processes share out its pieces, and each holds only a few."""

import itertools
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from typing import Any

import jax

from tpu_engine.errors import SourceChanged
from tpu_engine.hardware.sharding import any_process, on_first_process
from tpu_engine.models.spec.config import read_config
from tpu_engine.protocol.progress import Progress
from tpu_engine.protocol.stages.convert import SourceVersion
from tpu_engine.storage import runs, store
from tpu_engine.storage.model_files import PinnedModel, is_hub_id
from tpu_engine.storage.streaming import write_stream
from tpu_engine.weights.convert.converted_arrays import (
    PLAN_DIGEST,
    ArrayPiece,
    ConvertedArray,
    create_arrays,
    plan_arrays,
)
from tpu_engine.weights.convert.hf_checkpoint import main_dtype, open_with_format, stored_specs
from tpu_engine.weights.files.shards import TensorFile, as_bytes, carried_tensors
from tpu_engine.weights.files.source_format import CARRIED_FILE, SourceFormat

PIECES_IN_FLIGHT = 4


def convert(model: PinnedModel, folder: str, pinned: SourceVersion | None = None) -> dict[str, Any]:
    """Convert what `folder` lacks of the model, and return its manifest. Every process calls this.

    `pinned` is the version of the source after which the folder is named.
    """
    record = store.sealed(folder, runs.FORMAT)
    if not any_process(record is None):
        assert record
        return record
    if pinned and any_process(jax.process_index() == 0 and not _is_version(model, pinned)):
        raise SourceChanged(model.source)
    if jax.process_count() > 1 or not store.is_local(folder):
        model = replace(model, by_ranges=True)
    elif is_hub_id(model.source):
        _download(model)
    config = read_config(model.uri("config.json"))
    if model.has_weights:
        weights, source_format = open_with_format(model, config, headers_only=jax.process_index() > 0)
    else:
        weights = {}
        source_format = SourceFormat.usual(config)
    arrays = plan_arrays(weights, stored_specs(config, weights)) if weights else []
    on_first_process(lambda: _prepare_folder(model, arrays, folder))
    _write_missing_pieces(arrays, store.join(folder, "weights"))
    on_first_process(lambda: _write_carried(source_format, store.join(folder, CARRIED_FILE)))
    manifest = {
        "layout": source_format.for_manifest(),
        "config": config,
        "dtype": main_dtype(weights) if weights else "float32",
        "dtypes": {name: weight.dtype.name for name, weight in weights.items()},
    }

    def seal() -> None:
        model.require_unchanged()
        progress = Progress("taking the converted model's checksums", sum(store.files(folder).values()))
        store.seal(folder, manifest, runs.FORMAT, progress.advance)
        progress.advance(progress.total)

    on_first_process(seal)
    return store.read_json(store.join(folder, store.MANIFEST))


def _is_version(model: PinnedModel, pinned: SourceVersion) -> bool:
    return model.whole_stamp() == pinned.stamp or model.digest() == pinned.digest


def _download(model: PinnedModel) -> None:
    """Download the weights into the Hub's cache on this machine, where other stores and programs find them too."""
    names = model.weight_files()
    progress = Progress("downloading the model", len(names))
    for name in names:
        model.uri(name)
        progress.advance()


def _prepare_folder(model: PinnedModel, arrays: list[ConvertedArray], folder: str) -> None:
    """Keep what an unfinished conversion of these files left. A finished one has been damaged, and begins anew."""
    marker = store.join(folder, PLAN_DIGEST)
    wanted = store.digest([model.whole_stamp(), {array.name: array.metadata() for array in arrays}]).encode()
    is_unfinished = store.exists(marker) and not store.exists(store.join(folder, store.MANIFEST))
    if not (is_unfinished and store.read_bytes(marker) == wanted):
        store.remove(marker)  # It goes first, so that a half-removed conversion is never resumed.
        store.remove(folder)
    for name in model.side_files():
        store.write_bytes(store.join(folder, "source", name), store.read_bytes(model.uri(name)))
    if arrays:
        create_arrays(arrays, store.join(folder, "weights"))
    store.write_bytes(marker, wanted)


def _write_missing_pieces(arrays: list[ConvertedArray], folder: str) -> None:
    present = store.files(folder)
    any_process(False)  # All must have seen the same listing before one of them adds to it.
    missing = [piece for array in arrays for piece in array.pieces() if piece.path not in present]
    missing.sort(key=lambda piece: piece.size, reverse=True)
    share = missing[jax.process_index() :: jax.process_count()]
    progress = Progress("converting the model", sum(piece.size for piece in share))

    def write(piece: ArrayPiece) -> int:
        piece.write(folder)
        return piece.size

    with ThreadPool(PIECES_IN_FLIGHT) as pool:
        for size in pool.imap_unordered(write, share):
            progress.advance(size)


def _write_carried(source_format: SourceFormat, uri: str) -> None:
    """Copy the tensors that do not train, such as unused towers, into one file for the export to take them from."""
    if not source_format.carried:
        return
    file = TensorFile.of(CARRIED_FILE, carried_tensors(source_format.carried), host=0)
    tensors = (as_bytes(source_format.carried[tensor.name].read()) for tensor in file.tensors)
    progress = Progress("copying the tensors that do not train", file.size)
    write_stream(uri, itertools.chain([memoryview(file.header())], tensors), progress.advance)
