"""A family turns the config of one `model_type` into an architecture, and names each of our modules in its files."""

import difflib
import itertools
from dataclasses import replace
from typing import NamedTuple

from tpu_engine.data.images.processor import ImageProcessor
from tpu_engine.data.model_facts import context_of
from tpu_engine.errors import BadInput
from tpu_engine.models.families import (
    deepseek,
    falcon,
    gemma4,
    gpt,
    gpt_oss,
    llama_like,
    mistral3,
    mpt,
    muse_glimmer,
    nemotron_h,
    olmo,
    phi3,
    presets,
    qwen3_5,
    qwen4,
    qwen_vl,
    t5,
)
from tpu_engine.models.families.definition import Family, Modules
from tpu_engine.models.spec.architecture import STACKED, Architecture
from tpu_engine.models.spec.config_values import Config, require
from tpu_engine.models.spec.quantized_formats import quantization_method
from tpu_engine.models.spec.shapes import Spec
from tpu_engine.models.spec.weight_specs import module_depths, weight_specs

_FILES = (
    llama_like,
    qwen3_5,
    qwen4,
    qwen_vl,
    gemma4,
    gpt_oss,
    nemotron_h,
    deepseek,
    muse_glimmer,
    mistral3,
    phi3,
    olmo,
    gpt,
    falcon,
    mpt,
    presets,
    t5,
)
FAMILIES = {name: entry for file in _FILES for name, entry in file.FAMILIES.items()}
_FOR_IMAGES = "podtune_for_images"  # No file has this key.


class Tensor(NamedTuple):
    """One tensor of a checkpoint is `weights[weight][at]`, or its transpose."""

    weight: str
    at: tuple[int, ...]
    transposed: bool


class FusedTensor(NamedTuple):
    """A fused tensor holds all the experts of a layer."""

    shape: tuple[int, ...]
    parts: list[str]  # The tensors that have these names in the tensor table lie in it end to end.

    @property
    def transposed_shape(self) -> tuple[int, ...]:
        return (self.shape[0], *self.shape[:0:-1])


def family(config: Config) -> Family:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        (nearest,) = difflib.get_close_matches(str(model_type), FAMILIES, n=1, cutoff=0)
        raise BadInput(
            f"config.json: model_type = {model_type!r} is not supported; the nearest in name is {nearest}. "
            f"These are supported: {', '.join(sorted(FAMILIES))}"
        )
    require(config, is_causal=(True, None))
    quantization_method(config)
    return FAMILIES[model_type]


def architecture(config: Config) -> Architecture:
    scores = any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ())
    if scores and len(config.get("id2label") or ()) != 1:
        raise BadInput("config.json: id2label has several labels, and a reward model has one")
    arch = replace(family(config).architecture(config), scores=scores)
    if scores and arch.encoder:
        raise BadInput(f"config.json: architectures = {config['architectures']} is not supported")
    vision = family(config).vision
    if vision and (is_for_images(config) or not vision.is_carried):
        return replace(arch, vision=vision.tower(config, arch))
    return arch


def image_processor(config: Config) -> ImageProcessor | None:
    """Return the model's processor, or None if it takes no images."""
    vision = family(config).vision
    return vision.processor(config) if vision and config.get("vision_config") else None


def for_images(config: Config, has_images: bool = True) -> Config:
    """Return a config for work that has images, whose architecture has the tower, or for work that has none."""
    if has_images and image_processor(config) is None:
        raise BadInput(f"podtune has no vision tower for this {config['model_type']} model")
    for_text = {key: value for key, value in config.items() if key != _FOR_IMAGES}
    return for_text | {_FOR_IMAGES: True} if has_images else for_text


def is_for_images(config: Config) -> bool:
    return _FOR_IMAGES in config


def module_names(config: Config) -> Modules:
    entry = family(config)
    names = entry.modules(config) if callable(entry.modules) else entry.modules
    return names | entry.vision.modules if entry.vision else names


def tensor_table(config: Config, specs: dict[str, Spec] | None = None) -> dict[str, Tensor]:
    """Map a checkpoint's tensor names to our weights, which by default are the model's own.

    Conversion, export and adapters all read this table.
    """
    arch = architecture(config)
    modules = module_names(config)
    depths = module_depths(arch)
    table = {}
    for weight, spec in (specs or weight_specs(arch)).items():
        module, _, leaf = weight.rpartition(".")
        is_layer_kernel = weight.startswith(STACKED) and leaf == "weight" and len(spec.shape) == 3
        transposed = family(config).transposed and is_layer_kernel
        numbered_axes = spec.shape[: modules[module].count("{}")]
        for index in itertools.product(*map(range, numbered_axes)):
            numbers = list(index)
            if module in depths:  # We number a kind's layers among themselves, and the checkpoint numbers them all.
                numbers[0] = depths[module][index[0]]
            table[f"{modules[module].format(*numbers)}.{leaf}"] = Tensor(weight, index, transposed)
    return table


def fused_tensors(config: Config) -> dict[str, FusedTensor]:
    """Return the fused tensors that a checkpoint may have in place of each expert's own, by name."""
    if not family(config).fused:
        return {}
    specs = weight_specs(architecture(config))
    table = tensor_table(config)
    blocks = dict.fromkeys(name.partition(".experts.")[0] for name in table if ".experts." in name)
    fused = {}
    for block, (name, members) in itertools.product(blocks, family(config).fused.items()):
        _, experts, rows, *rest = specs[table[f"{block}.experts.0.{members[0]}"].weight].shape
        parts = [f"{block}.experts.{expert}.{member}" for expert in range(experts) for member in members]
        fused[f"{block}.experts.{name}"] = FusedTensor((experts, len(members) * rows, *rest), parts)
    return fused


def loaded_name(config: Config, name: str) -> str:
    """Return transformers' name for a saved tensor once it is loaded. Adapters and some checkpoints use these."""
    for saved, loaded in family(config).renamed.items():
        if name.startswith(saved):
            return loaded + name.removeprefix(saved)
    return name


def context_limit(config: Config) -> int:
    """Return the most tokens that a model of this config was made for."""
    return architecture(config).exact_limit.tokens or context_of(config) or 2048
