"""A vision tower lies among a model's carried tensors, and is taken from there by work that has images."""

from tpu_engine.errors import BadInput
from tpu_engine.models.families import Config, Tensor, architecture, for_images, tensor_table
from tpu_engine.models.spec.shapes import Spec
from tpu_engine.models.spec.weight_specs import weight_specs
from tpu_engine.weights.files.read import StoredTensor, Weight, check_tensor


def plain_name(name: str) -> str:
    """Strip a tower's tensor of the parts of its name that differ between files and releases of transformers."""
    return name.removeprefix("model.").replace(".vision_model.", ".")


def tower_specs(config: Config) -> dict[str, Spec]:
    """Describe the weights that a config has only because it is for images."""
    for_text = weight_specs(architecture(for_images(config, False)))
    return {name: spec for name, spec in weight_specs(architecture(config)).items() if name not in for_text}


def tower_table(config: Config) -> dict[str, Tensor]:
    specs = tower_specs(config)
    return tensor_table(config, specs) if specs else {}


def names_in_files(config: Config, carried: dict[str, StoredTensor]) -> dict[str, str]:
    """Map the tensor table's names of the tower's tensors to those of the files, where the files have them."""
    by_plain_name = {plain_name(name): name for name in carried}
    return {name: by_plain_name[plain_name(name)] for name in tower_table(config) if plain_name(name) in by_plain_name}


def tower_weights(config: Config, carried: dict[str, StoredTensor]) -> dict[str, Weight]:
    """Find the tensors of the tower's weights, and refuse a checkpoint with any missing or misshapen."""
    in_files = names_in_files(config, carried)
    weights = {name: Weight(spec.shape, {}) for name, spec in tower_specs(config).items()}
    for name, (weight, index, _) in tower_table(config).items():
        if name not in in_files:
            raise BadInput(f"the model has no tensor {name}, which its vision tower needs for images")
        tensor = carried[in_files[name]]
        check_tensor(name, tensor, weights[weight].shape[len(index) :])
        weights[weight].parts[index] = tensor
    return weights
