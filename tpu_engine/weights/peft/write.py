"""Writing a LoRA adapter in the files that PEFT reads, and reading it back from them."""

import re

import jax

from tpu_engine.models.families import Config, Tensor, family, is_for_images, loaded_name, module_names, tensor_table
from tpu_engine.models.families.multimodal import LOADED, TOWERS, without_towers
from tpu_engine.models.setup import Weights
from tpu_engine.models.spec import expert_lora, lora
from tpu_engine.models.spec.config import causal_lm_class
from tpu_engine.models.spec.weight_specs import is_vision, outer_linears, stacked_linears
from tpu_engine.storage import store
from tpu_engine.storage.model_files import ADAPTER_CONFIG, ADAPTER_FILE, is_hub_id
from tpu_engine.weights.export.side_files import write_adapter_side_files
from tpu_engine.weights.export.tensor_files import write_file
from tpu_engine.weights.export.tensor_reads import read_weights
from tpu_engine.weights.files.read import Weight, read_header
from tpu_engine.weights.loading import abstract
from tpu_engine.weights.peft.config import gate_up_patterns
from tpu_engine.weights.peft.read import PEFT_PREFIX, peft_name, router_name
from tpu_engine.weights.sharded_model import ShardedModel


def adapter_table(model: ShardedModel) -> dict[str, Tensor]:
    """Map the names that PEFT gives an adapter's tensors to their places in our weights."""
    table = {}
    specs = model.added_specs()
    for name, tensor in tensor_table(model.config, specs).items():
        leaf = ".weight" if lora.is_factor(name) else ""
        table[peft_name(model.config, name) + leaf] = tensor
    if "embed.weight" in specs:  # PEFT gives each module that shares the embedding a copy of its own.
        table |= {f"{module}.weight": Tensor("embed.weight", (), False) for module in _tied_modules(model)}
    if _loads_without_towers(model):  # Under the other class's names, PEFT and vLLM would leave the base as it is.
        table |= {without_towers(name): tensor for name, tensor in table.items()}
    return {PEFT_PREFIX + name: tensor for name, tensor in table.items()}


def write_pairs(model: ShardedModel, weights: Weights, folder: str) -> str | None:
    """Process 0 writes the adapter's tensors and no config, and gets the sha256 of their file."""
    return write_file(store.join(folder, ADAPTER_FILE), adapter_table(model), weights, model.setup.mesh)


def write_adapter(model: ShardedModel, weights: Weights, converted: str, folder: str) -> str | None:
    """Write an adapter with its config. Process 0 does the writing, and gets the sha256 of the tensors' file."""
    source = model.recipe.model
    settings = model.recipe.model.lora
    assert settings
    sha256 = write_pairs(model, weights, folder)
    config = {
        "peft_type": "LORA",
        **_loader_settings(model),
        "modules_to_save": _modules_to_save(model) or None,
        "base_model_name_or_path": source.source,
        "revision": source.revision if is_hub_id(source.source) else None,
        "r": settings.rank,
        "lora_alpha": settings.alpha,
        "use_rslora": settings.rslora,
        "lora_dropout": settings.dropout,
        **_target_settings(model),
        **gate_up_patterns(settings),
        "exclude_modules": _excluded_modules(model),
        "fan_in_fan_out": family(model.config).transposed,
        "inference_mode": True,
    }
    if jax.process_index() == 0:
        write_adapter_side_files(model, store.join(converted, "source"), folder)
        store.write_json(store.join(folder, ADAPTER_CONFIG), config)
    return sha256


def read_adapter(model: ShardedModel, folder: str) -> Weights:
    """Read the adapter that was exported to `folder` back onto the devices."""
    in_file = read_header(store.join(folder, ADAPTER_FILE))
    specs = model.added_specs()
    stored = {name: Weight(spec.shape, {}) for name, spec in specs.items()}
    for name, (weight, index, transposed) in adapter_table(model).items():
        stored[weight].parts[index] = in_file[name].transpose() if transposed else in_file[name]
    return read_weights(stored, {name: abstract(spec, model.setup.mesh, "float32") for name, spec in specs.items()})


def _target_settings(model: ShardedModel) -> Config:
    """Make the settings that name the modules and the parameters that have LoRA factors."""
    settings = model.recipe.model.lora
    assert settings
    names = module_names(model.config)
    targets = lora.targets(model.config, settings, model.recipe.model.vision == "trained")
    entry = family(model.config)
    modules = set()
    for ours, theirs in targets.items():
        holder, _, inside = names[ours].rpartition(theirs)
        qualifier = holder.split(".")[-2] + "." if theirs in entry.ambiguous_targets else ""
        modules.add(qualifier + theirs + inside)
    parameters = []
    if expert_lora.TARGET in settings.targets:
        parameters = [f"experts.{name}" for name in entry.expert_parameters]
    if expert_lora.ROUTER in settings.targets:
        if entry.has_linear_router:
            modules.add(router_name(model.config))
        else:
            parameters.append(f"{router_name(model.config)}.weight")
    return {"target_modules": sorted(modules), "target_parameters": parameters or None}


def _excluded_modules(model: ShardedModel) -> str | None:
    """Make a pattern for the modules that have a target's name and no LoRA factors."""
    entry = family(model.config)
    if TOWERS not in entry.carried and not entry.vision:
        return None
    # All else is excluded. PEFT then refuses a base whose names match no factor, and does not ignore it.
    outer = [name for name in outer_linears(model.setup.arch) if f"{name}.lora_A" in model.added_specs()]
    kept = [f"{LOADED}layers.", *(module_names(model.config)[name] for name in outer)]
    if _loads_without_towers(model):
        kept += [without_towers(name) for name in kept]
    patterns = list(map(re.escape, kept))
    for name in filter(is_vision, stacked_linears(model.setup.arch)):
        if f"{name}.lora_A" in model.added_specs():
            loaded = loaded_name(model.config, module_names(model.config)[name])
            patterns.append(r"\d+".join(map(re.escape, loaded.split("{}"))) + "$")
    return f"(?!{'|'.join(patterns)}).*"


def _tied_modules(model: ShardedModel) -> list[str]:
    """List the other modules that hold the embedding in transformers."""
    arch = model.setup.arch
    modules = list(family(model.config).copies)
    if arch.tied and not arch.scores:
        modules.append(loaded_name(model.config, module_names(model.config)["head"]))
    return modules


def _modules_to_save(model: ShardedModel) -> list[str]:
    """List the modules that train in full.

    PEFT matches the ends of names, so `norm` would be every norm. All but the usual few are therefore named in full.
    """
    modules = set()
    for name, tensor in adapter_table(model).items():
        module = name.removeprefix(PEFT_PREFIX).rpartition(".")[0]
        if tensor.weight.startswith(("embed.", "head.", "score.")):
            modules.add(module.rpartition(".")[2])
        elif not lora.is_factor(tensor.weight):
            modules.add(module)
    return sorted(modules)


def _loader_settings(model: ShardedModel) -> Config:
    """Make the settings by which PEFT's automatic loaders choose the base's class."""
    if model.setup.arch.scores:
        return {"task_type": "SEQ_CLS"}
    if model.setup.arch.encoder:
        return {"task_type": "SEQ_2_SEQ_LM"}
    would_lose_tower = is_for_images(model.config) and _loads_without_towers(model)
    if (causal_lm_class(model.config["model_type"]) or family(model.config).defaults) and not would_lose_tower:
        return {"task_type": "CAUSAL_LM"}
    # `AutoModelForCausalLM` does not know every model with a tower, and `AutoPeftModel` takes no adapter with a task.
    base_class = f"{family(model.config).classes}ForConditionalGeneration"
    return {"task_type": None, "auto_mapping": {"base_model_class": base_class, "parent_library": "transformers"}}


def _loads_without_towers(model: ShardedModel) -> bool:
    """Tell whether `AutoModelForCausalLM` takes the text model out of a checkpoint with towers, as for Qwen3.5."""
    has_towers = TOWERS in family(model.config).carried
    if not has_towers or model.setup.arch.scores:
        return False
    return causal_lm_class(model.config["model_type"]).endswith("ForCausalLM")
