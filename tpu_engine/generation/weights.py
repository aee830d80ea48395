"""For decoding, every weight lies in shards over all the devices that split it in training, and stays there.

Frozen matrices already rest so, and are used in place. Only those that train are copied, into the compute type.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpu_engine.hardware.sharding import axis_names, axis_parts, decoding_mesh, resting_sharding, sharding
from tpu_engine.models.layers.experts import Experts
from tpu_engine.models.offloaded import is_on_host, on_devices
from tpu_engine.models.quantized import Quantized, quantize
from tpu_engine.models.setup import Setup, Weights
from tpu_engine.models.spec import expert_lora
from tpu_engine.models.spec.architecture import STACKED
from tpu_engine.models.spec.frozen_formats import layer_matrices
from tpu_engine.models.spec.lora import factor_specs, is_factor
from tpu_engine.models.spec.weight_specs import is_vision, weight_specs
from tpu_engine.models.stacked import move_stack

Shapes = dict[str, jax.ShapeDtypeStruct]


class TowerWeights(NamedTuple):
    """A vision tower stays on the mesh for training, since it reads many patches at once."""

    setup: Setup
    weights: Weights


@dataclass(frozen=True)
class DecodingModel:
    """This is a model on the mesh for decoding."""

    setup: Setup
    weights: Weights
    # If the layers lie on the hosts, this quantized model on the devices proposes tokens for them to check.
    draft: Weights | None = None
    tower: TowerWeights | None = None


def for_decoding(setup: Setup, weights: Weights) -> DecodingModel:
    """Lay a model out for decoding. The given weights are untouched."""
    to_copy = {name: weights[name] for name in copies(setup, weights)}
    if to_copy:
        weights = weights | copying_program(setup, weights)(to_copy)
    drafted = {name: quantize(on_devices(weights[name]), like) for name, like in drafts(setup, weights).items()}
    return _on_decoding_mesh(setup, weights, drafted)


def abstract_for_decoding(setup: Setup, weights: Any) -> DecodingModel:
    """Describe what `for_decoding` makes of such weights."""
    return _on_decoding_mesh(setup, weights | copies(setup, weights), drafts(setup, weights))


def copies(setup: Setup, weights: Weights) -> Shapes:
    """Describe the copy of each weight that decoding cannot use as it is."""
    specs = weight_specs(setup.arch) | factor_specs(setup.arch)
    matrices = layer_matrices(setup.arch)
    found = {}
    for name, x in weights.items():
        if isinstance(x, Quantized) or is_on_host(x) or is_vision(name):
            continue
        shape = x.shape
        axes = specs[name].axes
        dtype = setup.dtype if "embed" in axes or is_factor(name) else x.dtype
        if split := _split_by_expert(setup, name):
            shape = jax.eval_shape(split, jax.ShapeDtypeStruct(shape, dtype)).shape
            axes = (None, "experts", None, None)
        elif is_factor(name):
            axes = tuple(None if axis == "embed" else axis for axis in axes)
        place = resting_sharding if name in matrices or is_factor(name) else sharding
        like = jax.ShapeDtypeStruct(shape, dtype, sharding=place(setup.mesh, shape, axes))
        if not _is_like(x, like):
            found[name] = like
    return found


def drafts(setup: Setup, weights: Weights) -> dict[str, Quantized]:
    """Describe the quantized stack that stands in for each one on the hosts."""
    if not setup.draft_format:
        return {}
    matrices = layer_matrices(setup.arch)
    on_hosts = [name for name in matrices if is_on_host(weights[name])]
    return {name: Quantized.abstract(matrices[name], setup.mesh, setup.draft_format, setup.dtype) for name in on_hosts}


def copying_program(setup: Setup, weights: Weights) -> Any:
    """Return the compiled function that makes the `copies` of those weights."""
    return _copying_program(setup, tuple(sorted(copies(setup, weights).items())))


@lru_cache(32)
def _copying_program(setup: Setup, wanted: tuple[tuple[str, jax.ShapeDtypeStruct], ...]) -> Any:
    def copy_weight(name: str, x: Array, like: jax.ShapeDtypeStruct) -> Array:
        if split := _split_by_expert(setup, name):
            return move_stack(x, like, split)
        return move_stack(x, like) if name.startswith(STACKED) and x.ndim > 2 else x.astype(like.dtype)

    def copy_for_decoding(weights: Weights) -> Weights:
        return {name: copy_weight(name, weights[name], like) for name, like in wanted}

    return jax.jit(copy_for_decoding, out_shardings={name: like.sharding for name, like in wanted})


def _split_by_expert(setup: Setup, name: str) -> Callable[[Array], Array] | None:
    """Return the function that gives each expert its own part of a LoRA factor, if this is one of the experts'."""
    pair, _, factor = name.removeprefix(STACKED).rpartition(".")
    if pair not in (expert_lora.GATE_UP_PAIR, expert_lora.DOWN_PAIR):
        return None
    number = next(kind.number for kind in setup.arch.depths if isinstance(kind, Experts))
    return partial(expert_lora.split_a if factor == "lora_A" else expert_lora.split_b, experts=number)


def _is_like(x: Any, like: jax.ShapeDtypeStruct) -> bool:
    placed = getattr(x, "sharding", None)
    if not isinstance(placed, NamedSharding) or (x.shape, x.dtype) != (like.shape, like.dtype):
        return False
    return placed.mesh == like.sharding.mesh and _splits(placed, x.ndim) == _splits(like.sharding, x.ndim)


def _splits(placed: NamedSharding, dimensions: int) -> list[tuple[str, ...]]:
    """List the mesh axes that split each dimension, without those of size 1."""
    spec = [*placed.spec, *[None] * (dimensions - len(placed.spec))]
    return [tuple(name for name in axis_names(entry) if placed.mesh.shape[name] > 1) for entry in spec]


def _on_decoding_mesh(setup: Setup, weights: Any, drafted: dict[str, Quantized]) -> DecodingModel:
    mesh = decoding_mesh(setup.mesh)
    of_tower = {name: x for name, x in weights.items() if is_vision(name)}
    weights = {name: x for name, x in weights.items() if name not in of_tower}
    weights, quantized = jax.tree.map(partial(_renamed, mesh), (weights, drafted))
    draft = weights | quantized if drafted else None
    return DecodingModel(replace(setup, mesh=mesh), weights, draft, TowerWeights(setup, of_tower) if of_tower else None)


def _renamed(mesh: Mesh, x: Any) -> Any:
    """Describe the same shards by the axes of the mesh for decoding. Nothing is copied."""
    spec = PartitionSpec(*(axis_parts(mesh, names) or None for names in _splits(x.sharding, x.ndim)))
    placed = x.sharding.update(mesh=mesh, spec=spec)
    if isinstance(x, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed)
    return jax.make_array_from_single_device_arrays(x.shape, placed, [shard.data for shard in x.addressable_shards])
