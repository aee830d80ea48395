"""The export stage writes the model, reads it back, and compares it with the trainer's."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from tpu_engine.errors import PodtuneError
from tpu_engine.hardware.sharding import any_process, on_first_process
from tpu_engine.models.setup import Weights
from tpu_engine.models.spec.weight_specs import weight_specs
from tpu_engine.protocol.events import LogEvent, emit
from tpu_engine.protocol.stages.export import ExportResult
from tpu_engine.storage import exports, store
from tpu_engine.storage.export_journal import ExportJournal
from tpu_engine.storage.model_files import ADAPTER_CONFIG, ADAPTER_FILE
from tpu_engine.weights.checksum import checksum
from tpu_engine.weights.export import layerwise, read_back, tensor_files
from tpu_engine.weights.export.side_files import write_side_files
from tpu_engine.weights.files.source_format import SourceFormat
from tpu_engine.weights.peft import merge
from tpu_engine.weights.peft.write import read_adapter, write_adapter, write_pairs
from tpu_engine.weights.sharded_model import ShardedModel, manifest

LEAST_KEPT = 0.9  # `auto` chooses a 16-bit type only if that keeps this share of what training changed.
# An export's loss may differ from the trainer's by this share of that loss or of 1, whichever is more.
LARGEST_GAP = {"float32": 1e-3, "bfloat16": 0.05, "float16": 0.05}
NOISE = 1e-6  # Equal weights give losses this far apart in two programs.

Probes = dict[str, merge.Probe]


class ExampleLosses(NamedTuple):
    """These are the objective's losses of some examples, each as a sum and its weight."""

    total: np.ndarray
    weight: np.ndarray

    @property
    def mean(self) -> float:
        return float(self.total.sum() / self.weight.sum())


def export(
    model: ShardedModel,
    read_trained: Callable[[], Weights],
    losses: Callable[[Weights], ExampleLosses],
    converted: str,
    folder: str,
) -> ExportResult:
    """Write `adapter/` and `model/` in `folder`, or what a killed export left unwritten.

    Only one copy of the model is on the devices at a time. The folder's journal stays, for the caller to make the
    stage's record from.
    """
    journal = ExportJournal(folder)
    on_first_process(journal.begin)
    # The adapter comes first: it needs little memory, and nothing that fails later can cost it.
    if lora_folder := exports.lora_folder(model.recipe.model):
        _export_adapter(model, read_trained(), converted, journal, lora_folder)

    source = manifest(converted)
    asked = model.recipe.export.dtype
    dtype = source["dtype"] if asked == "auto" else asked
    scale = model.setup.lora_scale

    weights = _exact_base(model, converted)
    start = losses(weights | model.load_start(converted))
    weights |= read_trained()
    trained = losses(weights)
    probes = merge.probe_adapted(weights, scale)

    note = None
    if dtype != "float32":
        weights = merge.merge(weights, scale, dtype, _left_in_float32(model, converted))
        kept = kept_share(start, trained, losses(weights))
        if kept < LEAST_KEPT:
            outcome = ", so the export is float32." if asked == "auto" else "; export.dtype: float32 keeps it all."
            note = f"Rounding to {dtype} keeps only {kept:.0%} of what training changed{outcome}"
            emit(LogEvent(level="warning", message=note))
        if note and asked == "auto":
            dtype = "float32"
            weights.clear()
            weights = _exact_base(model, converted) | read_trained()

    if dtype == "float32" and not model.has_room_for_float32():
        _write_layerwise(model, weights, probes, converted, journal)
        reloaded = trained  # The files cannot be run here. Every tensor in them was compared with these weights.
    else:
        if dtype == "float32":
            weights = merge.merge(weights, scale, dtype)
        weights = _write_whole(model, weights, probes, converted, journal, dtype)
        with _discarding_on_failure(journal):
            reloaded = losses(weights)
            _check_gap(trained.mean, reloaded.mean, dtype)
    result = ExportResult(
        dtype=dtype,
        start_loss=start.mean,
        trainer_loss=trained.mean,
        reloaded_loss=reloaded.mean,
        kept=kept_share(start, trained, reloaded),
    )
    if note:
        result["note"] = note
    return result


def _write_whole(
    model: ShardedModel, merged: Weights, probes: Probes, converted: str, journal: ExportJournal, dtype: str
) -> Weights:
    """Write the merged weights, and return those that are read back. It empties `merged`, to make room for them."""
    folder = _write_folder(model, tensor_files.DeviceWeights(merged, model.setup.mesh), converted, journal, dtype)
    written = checksum(merged)
    merged.clear()
    reloaded = read_back.read_model(model, folder)
    with _discarding_on_failure(journal):
        if checksum(reloaded) != written:
            raise PodtuneError(f"the weights read back from {folder} are not the trained weights")
        merge.check_merged(reloaded, probes)
    return reloaded


def _write_layerwise(
    model: ShardedModel, unmerged: Weights, probes: Probes, converted: str, journal: ExportJournal
) -> None:
    emit(LogEvent(message="The devices have no room for float32, so the model is written a layer at a time."))
    widened = layerwise.WidenedWeights(unmerged, model.setup.mesh, model.setup.lora_scale)
    folder = _write_folder(model, widened, converted, journal, "float32")
    with _discarding_on_failure(journal):
        layerwise.check_files(read_back.open_export(model, folder), widened, probes)


def _write_folder(
    model: ShardedModel, device_weights: tensor_files.DeviceWeights, converted: str, journal: ExportJournal, dtype: str
) -> str:
    """Write `model/` beside the journal, and return its path."""
    folder = store.join(journal.folder, "model")
    tensor_files.write_model(model, device_weights, SourceFormat.of_converted(converted), folder, journal)
    on_first_process(lambda: write_side_files(model, store.join(converted, "source"), folder, dtype))
    return folder


def kept_share(start: ExampleLosses, trained: ExampleLosses, exported: ExampleLosses) -> float:
    """Compute the share of training's change to the losses that an export keeps, from 0 to 1.

    It is the lower of two shares: of the mean loss, and of the examples' own. The second sees a change that is no gain.
    """
    noise = NOISE * max(1, abs(trained.mean))
    distances = [
        (abs(exported.mean - trained.mean), abs(trained.mean - start.mean)),
        (_distance(exported, trained), _distance(trained, start)),
    ]
    lost = [error / max(change, noise) for error, change in distances if error > noise]
    return max(0.0, 1 - max(lost, default=0.0))


def _distance(first: ExampleLosses, second: ExampleLosses) -> float:
    """Compute the root mean square of the differences between the examples' losses."""
    differences = (first.total - second.total) / first.weight
    return float(np.sqrt(np.average(differences**2, weights=first.weight)))


@contextlib.contextmanager
def _discarding_on_failure(journal: ExportJournal) -> Iterator[None]:
    """Discard the journal if a check fails, so that the next try does not resume from the files that failed it.

    The checks in the block must fail on every process alike.
    """
    try:
        yield
    except PodtuneError:
        on_first_process(journal.discard)
        raise


def _check_gap(trained: float, reloaded: float, dtype: str) -> None:
    if abs(reloaded - trained) > LARGEST_GAP[dtype] * max(1, abs(trained)):
        remedy = "" if dtype == "float32" else "; set export.dtype to auto or float32"
        raise PodtuneError(f"the {dtype} export's loss is {reloaded:.6g}, and the trainer's is {trained:.6g}{remedy}")


def in_float32(model: ShardedModel) -> ShardedModel:
    """Make the model compute in float32, since the rounding of a 16-bit compute type would hide the export's own."""
    kernel = "blockwise" if model.setup.attention == "cudnn" else model.setup.attention  # cuDNN has no float32.
    return replace(model, setup=replace(model.setup, dtype="float32", attention=kernel))


def _left_in_float32(model: ShardedModel, converted: str) -> set[str]:
    """Find the small weights that a 16-bit source keeps in float32, such as decay rates. So does the export."""
    if manifest(converted)["dtype"] == "float32":
        return set()
    dtypes = model.stored_dtypes(converted)
    specs = weight_specs(model.setup.arch)
    return {name for name, spec in specs.items() if "embed" not in spec.axes and dtypes.get(name) == "float32"}


def _exact_base(model: ShardedModel, converted: str) -> Weights:
    """Load the frozen weights in the source's own types."""
    dtypes = model.stored_dtypes(converted)
    return model.restore(
        converted, model.abstract_weights({name: dtypes.get(name, "float32") for name in model.frozen()})
    )


def _export_adapter(model: ShardedModel, weights: Weights, converted: str, journal: ExportJournal, name: str) -> None:
    """Write the LoRA weights into the folder `name` and read them back, unless the journal has them already."""
    folder = store.join(journal.folder, name)
    uri = store.join(folder, ADAPTER_FILE)
    made_from = store.digest(checksum(weights))
    is_whole = name == exports.PAIRS or store.exists(store.join(folder, ADAPTER_CONFIG))
    if any_process(jax.process_index() == 0 and is_whole and journal.is_finished(uri, made_from)):
        return
    on_first_process(lambda: store.remove(folder))
    if name == exports.ADAPTER:
        sha256 = write_adapter(model, weights, converted, folder)
    else:
        keys = ", ".join(exports.computed_with(model.recipe.model.config))
        message = f"No adapter is written, as PEFT would load its base without model.config's {keys}. Use the model."
        emit(LogEvent(level="warning", message=message))
        sha256 = write_pairs(model, weights, folder)
    any_process(False)
    reloaded = read_adapter(model, folder)
    if checksum(reloaded) != checksum({name: weights[name] for name in reloaded}):
        raise PodtuneError(f"the adapter read back from {folder} is not the trained adapter")
    if sha256:
        journal.note(uri, made_from, sha256)
