"""Which weights LoRA adds. They are named as PEFT names them, and are the only ones that train."""

from tpu_engine.errors import BadInput
from tpu_engine.models.architecture import STACKED, Spec, linears
from tpu_engine.models.families import Config, architecture, family
from tpu_engine.recipe.schema import Lora


def targets(config: Config, lora: Lora) -> dict[str, str]:
    """The adapted linear layers: our name, and the last part of theirs."""
    known = {name: family(config).modules[STACKED + name].rpartition(".")[2] for name in linears(architecture(config))}
    if unknown := set(lora.targets) - {"all-linear", *known.values()}:
        choices = ", ".join(dict.fromkeys(known.values()))
        raise BadInput(f"model.lora.targets: this model has no {min(unknown)}; use all-linear, or some of {choices}")
    return {ours: theirs for ours, theirs in known.items() if {"all-linear", theirs} & set(lora.targets)}


def adapter_specs(config: Config, lora: Lora) -> dict[str, Spec]:
    arch, specs = architecture(config), {}
    for name in targets(config, lora):
        (outputs, inputs), (output_axis, input_axis) = linears(arch)[name]
        specs[f"{STACKED}{name}.lora_A"] = Spec((arch.layers, lora.rank, inputs), (None, None, input_axis))
        specs[f"{STACKED}{name}.lora_B"] = Spec((arch.layers, outputs, lora.rank), (None, output_axis, None))
    return specs
