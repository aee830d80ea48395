"""The cache holds what a model keeps between tokens while sampling, with an entry for each kind that has a state.

Every array is [layers of the kind, rows, ...], and nothing here knows more about it than its kind's `state_specs`.
"""

import jax
import jax.numpy as jnp
from jax import Array

from tpu_engine.hardware.sharding import constrain
from tpu_engine.models.inputs import Cache
from tpu_engine.models.setup import Setup
from tpu_engine.models.spec.architecture import Architecture
from tpu_engine.models.spec.shapes import CacheSize, StateSpec

ENCODER_ENTRY = "encoder"
"""In a model with an encoder, this entry says which slots hold the source."""


def empty_cache(setup: Setup, rows: int, slots: int, int8: bool = False) -> Cache:
    def zeros(spec: StateSpec) -> Array:
        return constrain(jnp.zeros(spec.shape, spec.dtype), setup.mesh, *spec.axes)

    specs = cache_specs(setup.arch, CacheSize(rows, slots, setup.dtype, int8))
    return jax.tree.map(zeros, specs, is_leaf=lambda node: isinstance(node, StateSpec))


def grow_cache(setup: Setup, cache: Cache, rows: int, slots: int, int8: bool = False) -> Cache:
    """Return the cache's state, padded to this many rows and slots."""

    def grown(x: Array, spec: StateSpec) -> Array:
        return constrain(_pad_to(x, spec.shape), setup.mesh, *spec.axes)

    return jax.tree.map(grown, cache, cache_specs(setup.arch, CacheSize(rows, slots, setup.dtype, int8)))


def repeat_rows(cache: Cache, times: int) -> Cache:
    return jax.tree.map(lambda x: jnp.repeat(x, times, axis=1), cache)


def replace_row(cache: Cache, row: Array, single: Cache) -> Cache:
    """Put a cache of one row, which may have fewer slots, in the place of `row`. Nothing of the old row stays."""

    def replaced(x: Array, new: Array) -> Array:
        whole_row = _pad_to(new, (len(x), 1, *x.shape[2:]))
        return jax.lax.dynamic_update_slice_in_dim(x, whole_row, row, axis=1)

    return jax.tree.map(replaced, cache, single)


def cache_specs(arch: Architecture, size: CacheSize) -> dict[str, dict[str, StateSpec]]:
    specs = {}
    for kind, depths in arch.depths.items():
        if state := kind.state_specs(size):
            specs[kind.name] = {name: _stacked(spec, len(depths)) for name, spec in state.items()}
    if arch.encoder:
        specs[ENCODER_ENTRY] = {"is_source": _stacked(StateSpec((size.rows, size.slots), ("batch", None), "bool"), 1)}
    return specs


def _stacked(spec: StateSpec, layers: int) -> StateSpec:
    return StateSpec((layers, *spec.shape), (None, *spec.axes), spec.dtype)


def _pad_to(x: Array, shape: tuple[int, ...]) -> Array:
    return jnp.pad(x, [(0, wanted - size) for size, wanted in zip(x.shape, shape, strict=True)])
