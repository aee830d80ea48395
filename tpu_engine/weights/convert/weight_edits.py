"""Applying an adapter and new tokens to a checkpoint's weights. Each tensor is changed when it is read."""

import itertools
import math
import re
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from tpu_engine.errors import BadInput
from tpu_engine.models.families import Config, architecture, module_names, tensor_table
from tpu_engine.models.families.multimodal import TOWERS
from tpu_engine.models.spec import expert_lora
from tpu_engine.models.spec.architecture import STACKED
from tpu_engine.models.spec.lora import adapter_specs, factor_specs
from tpu_engine.models.spec.weight_specs import module_depths, weight_specs
from tpu_engine.recipe.schema import Lora
from tpu_engine.storage.model_files import PinnedModel
from tpu_engine.weights.files.carried_tower import plain_name
from tpu_engine.weights.files.read import DTYPES, StoredTensor, Weight, check_tensor
from tpu_engine.weights.peft.config import read_peft_config
from tpu_engine.weights.peft.read import AdapterTensors

BY_TOKEN = ("embed.weight", "head.weight", "head.bias", "per_layer.embed.weight")  # These have a row for each token.
FACTORS_KEPT = 8  # So many factors of experts stay in memory, since each expert of a layer needs the same ones.

Carried = dict[str, StoredTensor]
Pair = tuple[StoredTensor, StoredTensor]


def edited(
    stored: dict[str, Weight], carried: Carried, model: PinnedModel, config: Config
) -> tuple[dict[str, Weight], Carried]:
    """Make the weights that `config` describes, and the tensors that do not train, from those in the model's files."""
    specs = weight_specs(architecture(config))
    stored = {"head.weight": stored["embed.weight"]} | stored  # The adapter may untie the head.
    weights = {}
    for name, spec in specs.items():
        own = stored.get(name)  # A reward model's head may come from the adapter.
        weights[name] = Weight(spec.shape, dict(own.parts), own.dtype.name) if own else Weight(spec.shape, {})
    if model.adapter:
        tensors = AdapterTensors(model.adapter, model.by_ranges)
        tensors.drop_idle_towers(config)
        _apply_adapter(weights, tensors, model, config)
        _apply_to_experts(weights, tensors, model, config)
        _check_trainable(weights, config, tensors.source)
        carried = _adapted_carried(carried, tensors, model, config)
        tensors.check_all_taken(model.source)
    for name in weights.keys() & BY_TOKEN:
        parts = weights[name].parts
        parts[()] = _resized(parts[()], weights[name].shape[0], model.new_tokens)
    return weights, carried


def _apply_adapter(weights: dict[str, Weight], tensors: AdapterTensors, model: PinnedModel, config: Config) -> None:
    """Put the adapter's whole tensors into `weights`, and merge its LoRA factors or add them beside the weights."""
    adapter = model.adapter
    assert adapter
    settings = read_peft_config(adapter).lora()
    embeddings = tensors.take_embeddings(config)
    if architecture(config).tied and (head := tensors.take(config, f"{module_names(config)['head']}.weight")):
        embeddings.append(head)

    for name, (weight, index, transposed) in tensor_table(config).items():
        parts = weights[weight].parts
        shape = weights[weight].shape[len(index) :]
        whole = next(iter(embeddings), None) if weight == "embed.weight" else tensors.take(config, name)
        if whole:
            whole = whole.transpose() if transposed else whole
            check_tensor(name, whole, whole.shape[:1] + shape[1:] if weight in BY_TOKEN else shape)
            parts[index] = whole
        if index not in parts:
            raise BadInput(f"the adapter {tensors.source} has no tensor {name}, which its task_type implies")
        pair = tensors.take_pair(config, name) if len(shape) == 2 else None
        if pair is None:
            continue
        lora_a, lora_b = pair
        _check_pair(name, pair, parts[index], settings.rank, model)
        if adapter.is_merged:
            parts[index] = _merged(parts[index], lora_a, lora_b, settings.scale)
            continue
        _add_pair(weights, weight.removesuffix(".weight"), weights[weight].shape[: len(index)], index, pair)


def _add_pair(
    weights: dict[str, Weight], module: str, stacked: tuple[int, ...], index: tuple[int, ...], pair: Pair
) -> None:
    """Put a pair that goes on training at `index` of a module's factors, whose first axes have the sizes `stacked`."""
    for leaf, factor in zip(("lora_A", "lora_B"), pair, strict=True):
        weights.setdefault(f"{module}.{leaf}", Weight(stacked + factor.shape, {})).parts[index] = factor


def _apply_to_experts(weights: dict[str, Weight], tensors: AdapterTensors, model: PinnedModel, config: Config) -> None:
    """Merge the pairs that each hold all the experts of a layer, or add them beside the weights."""
    adapter = model.adapter
    assert adapter
    stacks = {name: weights[STACKED + name] for name in expert_lora.PLACES if STACKED + name in weights}
    if not stacks:
        return
    peft_config = read_peft_config(adapter)
    common = peft_config.lora()
    layers, experts = next(iter(stacks.values())).shape[:2]
    depths = module_depths(architecture(config))[STACKED + expert_lora.DOWN_PAIR]
    read = lru_cache(FACTORS_KEPT)(lambda factor: factor.read())

    for module, settings in ((expert_lora.GATE_UP_PAIR, peft_config.gate_up_lora()), (expert_lora.DOWN_PAIR, common)):
        specs = adapter_specs(config, Lora(rank=settings.rank, targets=[expert_lora.TARGET]))
        adapted = [name for name in stacks if expert_lora.PLACES[name].pair == module]
        for layer, depth in enumerate(depths):
            name = module_names(config)[STACKED + module].format(depth)
            pair = tensors.take_pair(config, f"{name}.weight")
            if pair is None:
                continue
            for leaf, factor in zip(("lora_A", "lora_B"), pair, strict=True):
                _check_factor(f"{name}'s {leaf}", factor, specs[f"{STACKED}{module}.{leaf}"].shape[1:], model)
            if not adapter.is_merged:  # All the pairs that train have one scale.
                pair = (pair[0], _scaled(pair[1], settings.scale / common.scale))
                _add_pair(weights, STACKED + module, (layers,), (layer,), pair)
                continue
            for kernels, expert in itertools.product(adapted, range(experts)):
                parts = stacks[kernels].parts
                read_update = partial(_expert_update, kernels, expert, experts, pair, read)
                parts[layer, expert] = _with_update(parts[layer, expert], read_update, settings.scale)


def _expert_update(
    kernels: str, expert: int, experts: int, pair: Pair, read: Callable[[StoredTensor], np.ndarray]
) -> np.ndarray:
    """Multiply one expert's parts of a layer's factors, which gives the unscaled update of one of its kernels."""
    right, left = expert_lora.by_expert(kernels, read(pair[0]), read(pair[1]), experts)
    return left[expert].astype(np.float32) @ right[expert].astype(np.float32)


def _with_update(base: StoredTensor, read_update: Callable[[], np.ndarray], scale: float) -> StoredTensor:
    return StoredTensor(base.uri, "F32", base.shape, lambda: base.read().astype(np.float32) + scale * read_update())


def _scaled(factor: StoredTensor, scale: float) -> StoredTensor:
    return StoredTensor(factor.uri, "F32", factor.shape, lambda: scale * factor.read().astype(np.float32))


def _adapted_carried(carried: Carried, tensors: AdapterTensors, model: PinnedModel, config: Config) -> Carried:
    """Apply what the adapter has learned for the towers to the tensors that do not train."""
    adapter = model.adapter
    assert adapter
    settings = read_peft_config(adapter).lora()
    in_towers = {plain_name(name): name for name in carried if re.search(TOWERS, name)}
    result = dict(carried)
    for name in [name for name in tensors.by_name if re.search(TOWERS, name) and ".lora_B." not in name]:
        if not adapter.is_merged:
            problem = f"the adapter {tensors.source} has trained {name}, and a tower's pairs cannot go on training"
            raise BadInput(f"{problem}. Leave out model.lora to merge it in")
        adapted = name.replace(".lora_A.", ".")
        own = in_towers.get(plain_name(adapted))
        if own is None:
            continue
        if whole := tensors.take(config, adapted):
            check_tensor(adapted, whole, carried[own].shape)
            result[own] = whole
        if len(carried[own].shape) == 2 and (pair := tensors.take_pair(config, adapted)):
            _check_pair(adapted, pair, carried[own], settings.rank, model)
            result[own] = _merged(result[own], *pair, settings.scale)
    tensors.drop_unused(config)
    return result


def _check_pair(name: str, pair: Pair, adapted: StoredTensor, rank: int, model: PinnedModel) -> None:
    outputs, inputs = adapted.shape
    _check_factor(f"{name}'s lora_A", pair[0], (rank, inputs), model)
    _check_factor(f"{name}'s lora_B", pair[1], (outputs, rank), model)


def _check_factor(name: str, factor: StoredTensor, shape: tuple[int, ...], model: PinnedModel) -> None:
    if factor.dtype not in DTYPES or factor.shape != shape:
        found = f"{factor.dtype} of shape {factor.shape}"
        raise BadInput(f"{factor.uri}: {name} is {found}; its rank and the base {model.source} imply {shape}")


def _check_trainable(weights: dict[str, Weight], config: Config, source: str) -> None:
    """Refuse an adapter that cannot go on training. LoRA's factors train as stacks, so every layer needs its pair."""
    trainable = factor_specs(architecture(config))
    for name, weight in weights.items():
        module, _, leaf = name.rpartition(".")
        if leaf == "lora_A" and (name not in trainable or len(weight.parts) < math.prod(weight.shape[:-2])):
            theirs = module_names(config)[module].removesuffix(".base_layer").rpartition(".")[2]
            problem = "in only some layers (layers_to_transform)" if name in trainable else "which model.lora cannot"
            raise BadInput(f"the adapter {source} adapts {theirs}, {problem}. Leave out model.lora to merge it in")


def _merged(base: StoredTensor, lora_a: StoredTensor, lora_b: StoredTensor, scale: float) -> StoredTensor:
    """Add a LoRA update to a tensor, in float32. In 16 bits, much of a small update would round away."""

    def read_rows(start: int, stop: int) -> np.ndarray:
        merged = lora_b.rows(start, stop).astype(np.float32) @ lora_a.read().astype(np.float32)
        merged *= scale
        merged += base.rows(start, stop).astype(np.float32, copy=False)
        return merged

    return StoredTensor(base.uri, "F32", base.shape, lambda: read_rows(0, base.shape[0]), read_rows)


def _resized(table: StoredTensor, size: int, new_tokens: range) -> StoredTensor:
    """Give a table `size` rows. New ones start at the mean of the old tokens', which barely changes a prediction."""
    if table.shape[0] == size and not new_tokens:
        return table
    shape = (size, *table.shape[1:])

    def read() -> np.ndarray:
        old = table.read()[:size]
        mean = old[: new_tokens.start if new_tokens else None].mean(0, dtype=np.float64).astype(old.dtype)
        rows = np.empty(shape, old.dtype)
        rows[: len(old)] = old
        rows[len(old) :] = mean
        rows[new_tokens.start : new_tokens.stop] = mean
        return rows

    return StoredTensor(table.uri, table.dtype, shape, read)
