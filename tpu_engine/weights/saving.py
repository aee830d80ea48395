"""Writing weights as transformers and PEFT read them. Every process calls these; process 0 writes."""

import math
from functools import partial

import jax
import numpy as np
from jax.sharding import Mesh
from safetensors.numpy import save_file

from tpu_engine.hardware.sharding import constrain
from tpu_engine.models import lora
from tpu_engine.models.families import Tensor, family, loaded_name, tensor_table
from tpu_engine.models.setup import Weights
from tpu_engine.storage import store
from tpu_engine.storage.model_files import INDEX, SINGLE, is_hub_id
from tpu_engine.weights.sharded_model import ShardedModel

ADAPTER_FILE = "adapter_model.safetensors"


def write_model(model: ShardedModel, weights: Weights, folder: str) -> None:
    """The host holds one shard file at a time."""
    table = tensor_table(model.config)
    sizes = {name: weights[w].nbytes // math.prod(weights[w].shape[: len(at)]) for name, (w, at, _) in table.items()}
    groups: list[list[str]] = []
    room = 0.0
    for name, size in sizes.items():
        if size > room:
            groups.append([])
            room = model.recipe.export.shard_gb * 1e9
        groups[-1].append(name)
        room -= size
    files = (
        [f"model-{i + 1:05}-of-{len(groups):05}.safetensors" for i in range(len(groups))] if groups[1:] else [SINGLE]
    )
    for file, names in zip(files, groups, strict=True):
        _write_file(store.join(folder, file), {name: table[name] for name in names}, weights, model.setup.mesh)
    if groups[1:] and jax.process_index() == 0:
        where = {name: file for file, names in zip(files, groups, strict=True) for name in names}
        store.write_json(
            store.join(folder, INDEX), {"metadata": {"total_size": sum(sizes.values())}, "weight_map": where}
        )


def adapter_table(model: ShardedModel) -> dict[str, Tensor]:
    table = {loaded_name(model.config, n): t for n, t in tensor_table(model.config, model.added_specs()).items()}
    return {f"base_model.model.{name.removesuffix('.weight')}.weight": tensor for name, tensor in table.items()}


def write_adapter(model: ShardedModel, weights: Weights, folder: str) -> None:
    source, settings = model.recipe.model, model.recipe.model.lora
    assert settings
    arch, vision = model.setup.arch, source.vision == "trained"
    _write_file(store.join(folder, ADAPTER_FILE), adapter_table(model), weights, model.setup.mesh)
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if arch.scores else "SEQ_2_SEQ_LM" if arch.encoder else "CAUSAL_LM",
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
