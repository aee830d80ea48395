"""Weights move to a mesh that is made for decoding, since on training's mesh every token would gather them again."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from tpu_engine.hardware.sharding import constrain, device_memory, resized, sharding
from tpu_engine.models.offloaded import is_on_host
from tpu_engine.models.quantized import Quantized
from tpu_engine.models.setup import Setup, Weights
from tpu_engine.models.spec.architecture import STACKED
from tpu_engine.models.spec.lora import factor_specs
from tpu_engine.models.spec.mesh_sizes import DecodingWork, decoding_sizes
from tpu_engine.models.spec.weight_specs import layer_axes, weight_specs


def for_decoding(setup: Setup, weights: Weights, prompts: int, width: int) -> tuple[Setup, Weights]:
    """Copy a model to the mesh for decoding this many prompts of `width` tokens. The given weights are untouched."""
    decoding = decoding_setup(setup, weights, prompts, width)
    if decoding == setup:
        return setup, weights
    return decoding, resharding_program(decoding, weights)(setup, decoding, weights)


def decoding_setup(setup: Setup, weights: Weights, prompts: int, width: int) -> Setup:
    if any(map(is_on_host, jax.tree.leaves(weights))):
        return setup
    copy = jax.tree.leaves(abstract_copy(setup, weights))
    weight_bytes = sum(x.size * jax.dtypes.itemsize_bits(x.dtype) / 8 for x in copy)
    work = DecodingWork(weight_bytes, prompts, width, jnp.dtype(setup.dtype).itemsize)
    sizes = decoding_sizes(setup.arch, dict(setup.mesh.shape), work, device_memory(setup.mesh))
    return replace(setup, mesh=resized(setup.mesh, sizes))


def resharding_program(decoding: Setup, weights: Weights) -> Any:
    """Jit the copy to the decoding mesh.

    Without `out_shardings`, a result that the training mesh cannot describe would be left whole.
    """
    shardings = jax.tree.map(lambda x: x.sharding, abstract_copy(decoding, weights))
    return jax.jit(_moved, static_argnums=(0, 1), out_shardings=shardings)


def _moved(training: Setup, decoding: Setup, weights: Weights) -> Weights:
    """Copy the weights to the mesh for decoding, and cast them before they move."""
    before = abstract_copy(training, weights)
    after = abstract_copy(decoding, weights)
    return {name: jax.tree.map(partial(_move, name), x, before[name], after[name]) for name, x in weights.items()}


def _move(name: str, weight: Array, before: jax.ShapeDtypeStruct, after: jax.ShapeDtypeStruct) -> Array:
    """Gather one layer at a time and keep this device's part of it. The compiler would gather the whole stack."""
    is_stack = name.startswith(STACKED)

    def placed(x: Array, whole: NamedSharding) -> Array:
        spec = PartitionSpec(*whole.spec[1:]) if is_stack else whole.spec
        return jax.lax.with_sharding_constraint(x, whole.update(spec=spec))

    def regrouped(x: Array) -> Array:
        cast = jax.lax.optimization_barrier(placed(x.astype(after.dtype), before.sharding))
        gathered = jax.lax.optimization_barrier(constrain(cast, before.sharding.mesh))
        return placed(gathered, after.sharding)

    return jax.lax.map(regrouped, weight) if is_stack else regrouped(weight)


def abstract_copy(setup: Setup, weights: Weights) -> dict[str, Any]:
    """Return the shapes, types and shardings that the weights would have in the compute type, on this mesh."""
    specs = weight_specs(setup.arch) | factor_specs(setup.arch)

    def placed(axes: tuple[str | None, ...], x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding(setup.mesh, x.shape, axes))

    cast = jax.eval_shape(partial(in_compute_type, dtype=setup.dtype), weights)
    return {name: jax.tree.map(partial(placed, specs[name].axes), x) for name, x in cast.items()}


def in_compute_type(weights: Weights, dtype: str) -> Weights:
    """Cast the matrices to the compute type once, so that they are not cast for each token."""
    plain = {name: x for name, x in weights.items() if not (isinstance(x, Quantized) or is_on_host(x))}
    return weights | {name: x.astype(dtype) for name, x in plain.items() if len(layer_axes(name, x.ndim)) > 1}
