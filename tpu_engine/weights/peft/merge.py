"""Merging LoRA's updates into the weights, and checking that a merged model holds them."""

import zlib
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from tpu_engine.errors import PodtuneError
from tpu_engine.models.offloaded import on_devices, placed_like
from tpu_engine.models.setup import Weights
from tpu_engine.models.spec import expert_lora
from tpu_engine.models.spec.architecture import STACKED

SUMMING_ERROR = 1e-5  # A product in float32 may be wrong by this share of its size.


class Probe(NamedTuple):
    """A probe is a vector of random signs, with the product that an adapted matrix, or a stack of them, must give."""

    vector: Array  # [inputs]
    product: Array  # [..., outputs]


def merge(weights: Weights, scale: float, dtype: str, unrounded: Collection[str] = ()) -> Weights:
    """Add LoRA's updates to the weights, and round to `dtype`. This empties `weights`, to hold the model only once."""
    merged = {}
    for name in [name for name in weights if "lora_" not in name]:
        pair = pair_of(name, weights)
        merged[name] = _merged_in_place(weights.pop(name), pair, scale, "float32" if name in unrounded else dtype)
    weights.clear()
    return merged


def _merged_in_place(weight: Array, pair: list[Array], scale: float, dtype: str) -> Array:
    """Merge one weight, and leave the result where the weight lies: on the devices, or on the hosts."""
    if not pair and weight.dtype == dtype:
        return weight
    at_hand = on_devices(weight)
    merged = program_for(weight.dtype, dtype)(at_hand, pair, scale, dtype, at_hand.sharding)
    return placed_like(merged, weight)


def program_for(source_dtype: DTypeLike, dtype: str) -> Any:
    """Choose the merging program. A weight that keeps its type is overwritten, so that it is never held twice."""
    return merge_over if jnp.dtype(source_dtype) == jnp.dtype(dtype) else merge_one


def probe_adapted(weights: Weights, scale: float) -> dict[str, Probe]:
    """Take a probe of each adapted weight as training computes: through the base and LoRA's factors, unmerged."""
    probes = {}
    for name, weight in weights.items():
        pair = pair_of(name, weights)
        if pair:
            seed = zlib.crc32(name.encode()) >> 1
            probes[name] = jax.block_until_ready(_probe(on_devices(weight), pair, scale, seed))
    return probes


def check_merged(merged: Weights, probes: dict[str, Probe]) -> None:
    """Raise unless each merged matrix gives its probe's product, but for the rounding of its type."""
    for name, probe in probes.items():
        if not agrees(on_devices(merged[name]), probe):
            raise PodtuneError(f"the exported {name} is not the base plus the trained LoRA update")


def pair_of(name: str, weights: Mapping[str, Any]) -> list[Any]:
    """Return LoRA's factors A and B of a weight, or an empty list if it is not adapted."""
    kernels = name.removeprefix(STACKED)
    if kernels in expert_lora.PLACES:
        factors = [
            weights[STACKED + factor] for factor in expert_lora.factor_names(kernels) if STACKED + factor in weights
        ]
        return expert_lora.by_expert(kernels, factors[0], factors[1], weights[name].shape[1]) if factors else []
    return [weights[factor] for factor in _factors(name) if factor in weights]


def _factors(name: str) -> list[str]:
    module, _, leaf = name.rpartition(".")
    return [f"{module}.lora_A", f"{module}.lora_B"] if leaf == "weight" else []


@partial(jax.jit, static_argnums=(2, 3, 4))
def merge_one(weight: Array, pair: list[Array], scale: float, dtype: str, placed: Any) -> Array:
    """Add its update to one weight, if it has one. A stack is widened to float32 a layer at a time."""
    if not pair:
        return jax.lax.with_sharding_constraint(weight.astype(dtype), placed)
    if weight.ndim == 2:
        return jax.lax.with_sharding_constraint(_merged_layer(weight, *pair, scale=scale, dtype=dtype), placed)
    merged = jax.lax.map(lambda layer: _merged_layer(*layer, scale=scale, dtype=dtype), (weight, *pair))
    return jax.lax.with_sharding_constraint(merged, placed)


@partial(jax.jit, donate_argnums=0, static_argnums=(2, 3, 4))
def merge_over(weight: Array, pair: list[Array], scale: float, dtype: str, placed: Any) -> Array:
    """Do what `merge_one` does, in the memory of a weight whose type is `dtype` already."""

    def overwrite_layer(number: Array, stack: Array) -> Array:
        lora_a, lora_b = pair
        layer = _merged_layer(stack[number], lora_a[number], lora_b[number], scale=scale, dtype=dtype)
        stack = jax.lax.dynamic_update_index_in_dim(stack, layer, number, 0)
        return jax.lax.with_sharding_constraint(stack, placed)

    if weight.ndim == 2:
        return merge_one(weight, pair, scale, dtype, placed)
    merged = jax.lax.fori_loop(0, len(weight), overwrite_layer, weight) if pair else weight
    return jax.lax.with_sharding_constraint(merged, placed)


def _merged_layer(base: Array, lora_a: Array, lora_b: Array, *, scale: float, dtype: str) -> Array:
    return (base.astype(jnp.float32) + scale * jnp.matmul(lora_b, lora_a, precision="highest")).astype(dtype)


@jax.jit
def _probe(weight: Array, pair: list[Array], scale: float, seed: int) -> Probe:
    lora_a, lora_b = pair
    vector = jax.random.rademacher(jax.random.key(seed), weight.shape[-1:], jnp.float32)
    return Probe(vector, _times(weight, vector) + scale * _times(lora_b, _times(lora_a, vector)))


@jax.jit
def agrees(weight: Array, probe: Probe) -> Array:
    """Tell whether a merged matrix, or each in a stack, gives the probe's product."""
    error = jnp.linalg.norm(_times(weight, probe.vector) - probe.product, axis=-1)
    # Rounding moves each element by at most half a step. With random signs, those errors add up to about their norm.
    size = jnp.sqrt(jnp.square(weight.astype(jnp.float32)).sum((-2, -1)))
    allowed = (float(jnp.finfo(weight.dtype).eps) + SUMMING_ERROR) * size
    return (error <= allowed).all()


def _times(matrix: Array, vector: Array) -> Array:
    """Multiply by a vector as a sum, which the compiler fuses with the cast. A matmul would need a float32 copy."""
    return (matrix.astype(jnp.float32) * vector[..., None, :]).sum(-1)
