"""For each `model_type`: its config as decoder switches, and its name for each of our modules."""

import itertools
from dataclasses import replace
from typing import NamedTuple

from tpu_engine.errors import BadInput
from tpu_engine.models.architecture import STACKED, Architecture, Spec, weight_specs
from tpu_engine.models.families import falcon, gpt, llama, mpt, presets, qwen_vl, t5
from tpu_engine.models.families.definition import Config, Family, Modules, require

FAMILIES = {
    name: entry for file in (llama, gpt, falcon, mpt, presets, t5, qwen_vl) for name, entry in file.FAMILIES.items()
}


class Tensor(NamedTuple):
    """One tensor of a checkpoint is `weights[weight][at]`, or its transpose."""

    weight: str
    at: tuple[int, ...]
    transposed: bool


def family(config: Config) -> Family:
    require(config, model_type=tuple(FAMILIES), quantization_config=(None,), is_causal=(True, None))
    return FAMILIES[config["model_type"]]


def architecture(config: Config) -> Architecture:
    scores = any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ())
    if scores and len(config.get("id2label") or ()) != 1:
        raise BadInput("config.json: id2label has several labels, and a reward model has one")
    arch = replace(family(config).architecture(config), scores=scores)
    if arch.heads % arch.kv_heads:
        raise BadInput(f"config.json: {arch.kv_heads} key and value heads do not divide {arch.heads} attention heads")
    if scores and (arch.encoder or arch.vision):
        raise BadInput(f"config.json: architectures = {config['architectures']} is not supported")
    return arch


def module_names(config: Config) -> Modules:
    names = family(config).modules
    return names(architecture(config)) if callable(names) else names


def tensor_table(config: Config, specs: dict[str, Spec] | None = None) -> dict[str, Tensor]:
    """Checkpoint names to our weights (by default the model's own). Import, export and adapters all read this."""
    modules, table = module_names(config), {}
    for weight, (shape, _) in (specs or weight_specs(architecture(config))).items():
        module, _, leaf = weight.rpartition(".")
        transposed = family(config).transposed and weight.startswith(STACKED) and leaf == "weight" and len(shape) == 3
        for index in itertools.product(*map(range, shape[: modules[module].count("{}")])):
            table[f"{modules[module].format(*index)}.{leaf}"] = Tensor(weight, index, transposed)
    return table


def loaded_name(config: Config, name: str) -> str:
    """What transformers calls a saved tensor once it is loaded. Adapters, and some checkpoints, use these names."""
    starts = family(config).renamed.items()
    return next((new + name.removeprefix(old) for old, new in starts if name.startswith(old)), name)
