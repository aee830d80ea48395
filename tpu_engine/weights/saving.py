"""Writing weights as transformers and PEFT read them. Every process calls these; process 0 writes."""

import math
from functools import partial

import jax
import numpy as np
from huggingface_hub import split_state_dict_into_shards_factory
from jax.sharding import Mesh
from safetensors.numpy import save_file

from tpu_engine.hardware.sharding import constrain
from tpu_engine.models import lora
from tpu_engine.models.architecture import Architecture
from tpu_engine.models.families import Tensor, family, loaded_name, tensor_table
from tpu_engine.models.setup import Weights
from tpu_engine.storage import store
from tpu_engine.storage.model_files import INDEX, is_hub_id
from tpu_engine.weights.sharded_model import ShardedModel

ADAPTER_FILE = "adapter_model.safetensors"


def write_model(model: ShardedModel, weights: Weights, folder: str) -> None:
    """Write the weights as safetensors files of `export.shard_gb`. The host holds one file at a time."""
    table = tensor_table(model.config)
    shards = split_state_dict_into_shards_factory(
        table,
        get_storage_size=lambda tensor: _size(tensor, weights),
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=int(model.recipe.export.shard_gb * 1e9),
    )
    for file, names in shards.filename_to_tensors.items():
        _write_file(store.join(folder, file), {name: table[name] for name in names}, weights, model.setup.mesh)
    if shards.is_sharded and jax.process_index() == 0:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        store.write_json(store.join(folder, INDEX), index)


def _size(tensor: Tensor, weights: Weights) -> int:
    """The bytes of one tensor, which may be one layer of a stacked weight."""
    name, index, _ = tensor
    return math.prod(weights[name].shape[len(index) :]) * weights[name].dtype.itemsize


def adapter_table(model: ShardedModel) -> dict[str, Tensor]:
    """The adapter's tensors, by the names that PEFT gives them."""
    table = {}
    for name, tensor in tensor_table(model.config, model.added_specs()).items():
        module = loaded_name(model.config, name).removesuffix(".weight")
        table[f"base_model.model.{module}.weight"] = tensor
    return table


def write_adapter(model: ShardedModel, weights: Weights, folder: str) -> None:
    source = model.recipe.model
    settings = model.recipe.model.lora
    assert settings
    arch = model.setup.arch
    vision = source.vision == "trained"
    _write_file(store.join(folder, ADAPTER_FILE), adapter_table(model), weights, model.setup.mesh)
    config = {
        "peft_type": "LORA",
        "task_type": _peft_task(arch),
        "modules_to_save": ["score"] if arch.scores else None,
        "base_model_name_or_path": source.source,
        "revision": source.revision if is_hub_id(source.source) else None,
        "r": settings.rank,
        "lora_alpha": settings.alpha,
        "lora_dropout": settings.dropout,
        "target_modules": sorted(set(lora.targets(model.config, settings, vision).values())),
        "exclude_modules": (".*patch_embed.*" if vision else ".*visual.*") if arch.vision else None,
        "fan_in_fan_out": family(model.config).transposed,
        "inference_mode": True,
    }
    if jax.process_index() == 0:
        store.write_json(store.join(folder, "adapter_config.json"), config)


def _peft_task(arch: Architecture) -> str:
    if arch.scores:
        return "SEQ_CLS"
    return "SEQ_2_SEQ_LM" if arch.encoder else "CAUSAL_LM"


def _write_file(uri: str, table: dict[str, Tensor], weights: Weights, mesh: Mesh) -> None:
    tensors = {}
    for name, (weight, index, transposed) in table.items():
        whole = _gather(weights[weight], index, mesh).block_until_ready()
        if jax.process_index() == 0:
            tensors[name] = np.ascontiguousarray(np.asarray(whole).T if transposed else whole)
    if jax.process_index() == 0:
        with store.writing(uri) as path:
            save_file(tensors, path, metadata={"format": "pt"})


@partial(jax.jit, static_argnums=2)
def _gather(weight: jax.Array, index: tuple[int, ...], mesh: Mesh) -> jax.Array:
    return constrain(weight[index], mesh)
