"""Reading an export back onto the devices, by the path that any checkpoint takes in."""

from tpu_engine.errors import PodtuneError
from tpu_engine.models.families import architecture, for_images, is_for_images
from tpu_engine.models.setup import Weights
from tpu_engine.models.spec.config import read_config
from tpu_engine.storage import exports, store
from tpu_engine.storage.model_files import pin_model
from tpu_engine.weights.convert.hf_checkpoint import main_dtype, open_checkpoint
from tpu_engine.weights.export.tensor_reads import read_weights
from tpu_engine.weights.files.read import Weight
from tpu_engine.weights.peft.write import read_adapter
from tpu_engine.weights.sharded_model import ShardedModel


def read_model(model: ShardedModel, folder: str) -> Weights:
    """Read an exported model's weights, in the types that its files have."""
    stored = open_export(model, folder)
    return read_weights(stored, model.abstract_weights({name: weight.dtype for name, weight in stored.items()}))


def read_for_scoring(model: ShardedModel, converted: str, folder: str) -> Weights:
    """Read the export in `folder` for inference, in the compute type."""
    stored = open_export(model, store.join(folder, "model"))
    if model.recipe.model.lora and main_dtype(stored) == "float32" and model.setup.dtype != "float32":
        # In the compute type, merged weights would lose what the files keep. The adapter is the same model.
        name = exports.PAIRS if store.files(store.join(folder, exports.PAIRS)) else exports.ADAPTER
        return model.load_frozen(converted) | read_adapter(model, store.join(folder, name))
    return model.read_untrained(stored)


def open_export(model: ShardedModel, folder: str) -> dict[str, Weight]:
    """Open the weights in an exported model's folder without reading them, and check its config."""
    pinned = pin_model(folder)
    config = for_images(read_config(pinned.uri("config.json")), is_for_images(model.config))
    if architecture(config) != model.setup.arch:
        raise PodtuneError(f"{folder}/config.json does not describe the model that was trained")
    return open_checkpoint(pinned, config)
