"""Which weights LoRA adds. They are named as PEFT names them, and are the only ones that train."""

from tpu_engine.errors import BadInput
from tpu_engine.models.families import Config, architecture, module_names
from tpu_engine.models.shapes import Spec
from tpu_engine.models.weight_specs import is_vision, stacked_linears, weight_specs
from tpu_engine.recipe.schema import Lora


def targets(config: Config, lora: Lora, vision: bool = False) -> dict[str, str]:
    """The adapted linear layers: our name, and the last part of theirs. `vision` lets in the vision tower's."""
    modules = module_names(config)
    linears = [name for name in stacked_linears(architecture(config)) if vision or not is_vision(name)]
    known = {name: modules[name].rpartition(".")[2] for name in linears}
    if unknown := set(lora.targets) - {"all-linear", *known.values()}:
        choices = ", ".join(dict.fromkeys(known.values()))
        raise BadInput(f"model.lora.targets: cannot adapt {min(unknown)} here; use all-linear, or some of {choices}")
    if "all-linear" in lora.targets:
        return known
    return {ours: theirs for ours, theirs in known.items() if theirs in lora.targets}


def adapter_specs(config: Config, lora: Lora, vision: bool = False) -> dict[str, Spec]:
    weights = weight_specs(architecture(config))
    specs = {}
    for name in targets(config, lora, vision):
        adapted = weights[f"{name}.weight"]
        layers, outputs, inputs = adapted.shape
        _, output_axis, input_axis = adapted.axes
        specs[f"{name}.lora_A"] = Spec((layers, lora.rank, inputs), (None, None, input_axis))
        specs[f"{name}.lora_B"] = Spec((layers, outputs, lora.rank), (None, output_axis, None))
    return specs
