"""Which weights LoRA adds. They are named as PEFT names them, and are the only ones that train."""

from tpu_engine.errors import BadInput
from tpu_engine.models.architecture import Spec, is_vision, linears, stacks, weight_specs
from tpu_engine.models.families import Config, architecture, module_names
from tpu_engine.recipe.schema import Lora


def targets(config: Config, lora: Lora, vision: bool = False) -> dict[str, str]:
    """The adapted linear layers: our name, and the last part of theirs. `vision` lets in the vision tower's."""
    ours = [prefix + name for prefix, stack in stacks(architecture(config)).items() for name in linears(stack)]
    known = {name: module_names(config)[name].rpartition(".")[2] for name in ours if vision or not is_vision(name)}
    if unknown := set(lora.targets) - {"all-linear", *known.values()}:
        choices = ", ".join(dict.fromkeys(known.values()))
        raise BadInput(f"model.lora.targets: cannot adapt {min(unknown)} here; use all-linear, or some of {choices}")
    return {ours: theirs for ours, theirs in known.items() if {"all-linear", theirs} & set(lora.targets)}


def adapter_specs(config: Config, lora: Lora, vision: bool = False) -> dict[str, Spec]:
    weights, specs = weight_specs(architecture(config)), {}
    for name in targets(config, lora, vision):
        (layers, outputs, inputs), (_, output_axis, input_axis) = weights[f"{name}.weight"]
        specs[f"{name}.lora_A"] = Spec((layers, lora.rank, inputs), (None, None, input_axis))
        specs[f"{name}.lora_B"] = Spec((layers, outputs, lora.rank), (None, output_axis, None))
    return specs
