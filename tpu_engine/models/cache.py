"""The cache holds what a model keeps between tokens while sampling, with an entry for each kind that has a state.

Every array is [layers of the kind, rows, ...], and nothing here knows more about it than its kind's `state_specs`.
"""

import math
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from tpu_engine.hardware.sharding import axis_names, sharding
from tpu_engine.models.inputs import Cache
from tpu_engine.models.setup import Setup
from tpu_engine.models.spec.architecture import Architecture
from tpu_engine.models.spec.shapes import CacheSize, StateSpec

ENCODER_ENTRY = "encoder"
"""In a model with an encoder, this entry says which slots hold the source."""

IMAGES_ENTRY = "images"
"""Where an image takes fewer of RoPE's positions than it has tokens, this entry counts how far a row's lag behind."""

NO_ROW = -1


def abstract_cache(setup: Setup, size: CacheSize) -> Any:
    """Return the shapes, types and shardings of a cache."""

    def placed(spec: StateSpec) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(spec.shape, spec.dtype, sharding=sharding(setup.mesh, spec.shape, spec.axes))

    return jax.tree.map(placed, cache_specs(setup.arch, size), is_leaf=lambda node: isinstance(node, StateSpec))


def row_multiple(setup: Setup) -> int:
    """Return the number of rows at which every array of a cache is split over all the devices."""
    mesh = setup.mesh
    like = abstract_cache(setup, CacheSize(mesh.size, 1, setup.dtype))
    return math.lcm(*(mesh.size // x.sharding.shard_shape(x.shape)[1] for x in jax.tree.leaves(like)))


def row_of_each_replica(setup: Setup, size: CacheSize) -> CacheSize:
    return size._replace(rows=setup.mesh.shape["dp"])


def empty_cache(setup: Setup, size: CacheSize) -> Cache:
    return _placing(_zeros, setup, size)(setup, size)


def take_rows(setup: Setup, size: CacheSize, cache: Cache, rows: ArrayLike) -> Cache:
    """Copy a row from each replica of a cache of this size, into a cache with one row for each replica.

    A replica is a place along `dp`, and `rows` count from its first. `NO_ROW` gives an empty row.
    """
    return _placing(_take_rows, setup, row_of_each_replica(setup, size))(setup, size, cache, rows)


def put_rows(setup: Setup, size: CacheSize, cache: Cache, rows: ArrayLike, taken: Cache) -> Cache:
    """Undo `take_rows`, and use the cache up. The rows may have fewer slots. `NO_ROW` leaves a replica as it is."""
    return _placing(_put_rows, setup, size, donated=(2,))(setup, size, cache, rows, taken)


def shardings_of(like: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding, like)


@lru_cache(256)
def _placing(function: Any, setup: Setup, size: CacheSize, donated: tuple[int, ...] = ()) -> Any:
    """Jit a function that makes a cache, so that every cache of a size has the very same shardings."""
    shardings = shardings_of(abstract_cache(setup, size))
    return jax.jit(function, static_argnums=(0, 1), donate_argnums=donated, out_shardings=shardings)


def _zeros(setup: Setup, size: CacheSize) -> Cache:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), abstract_cache(setup, size))


def _take_rows(setup: Setup, size: CacheSize, cache: Cache, rows: Array) -> Cache:
    def take(row_axes: tuple[str, ...], part: Array, row: Array) -> Array:
        index, is_here = _place_in(part, row, row_axes)
        found = jnp.where(is_here, jax.lax.dynamic_slice_in_dim(part, index, 1, axis=1), 0)
        return (jax.lax.psum(found, row_axes) if row_axes else found).astype(part.dtype)

    def on_mesh(x: Array, placed: NamedSharding) -> Array:
        row_axes, taken_spec = _row_split(placed)
        specs: dict[str, Any] = {"in_specs": (placed.spec, PartitionSpec("dp")), "out_specs": taken_spec}
        return jax.shard_map(partial(take, row_axes), mesh=setup.mesh, check_vma=False, **specs)(x, rows)

    return jax.tree.map(on_mesh, cache, shardings_of(abstract_cache(setup, size)))


def _put_rows(setup: Setup, size: CacheSize, cache: Cache, rows: Array, taken: Cache) -> Cache:
    def put(row_axes: tuple[str, ...], part: Array, row: Array, new: Array) -> Array:
        index, is_here = _place_in(part, row, row_axes)
        old = jax.lax.dynamic_slice_in_dim(part, index, 1, axis=1)
        padded = jnp.pad(new, [(0, wanted - has) for has, wanted in zip(new.shape, old.shape, strict=True)])
        return jax.lax.dynamic_update_slice_in_dim(part, jnp.where(is_here, padded, old), index, axis=1)

    def on_mesh(x: Array, new: Array, placed: NamedSharding) -> Array:
        row_axes, taken_spec = _row_split(placed)
        specs: dict[str, Any] = {"in_specs": (placed.spec, PartitionSpec("dp"), taken_spec), "out_specs": placed.spec}
        return jax.shard_map(partial(put, row_axes), mesh=setup.mesh, check_vma=False, **specs)(x, rows, new)

    return jax.tree.map(on_mesh, cache, taken, shardings_of(abstract_cache(setup, size)))


def _row_split(placed: NamedSharding) -> tuple[tuple[str, ...], PartitionSpec]:
    """Return the mesh axes that split a replica's rows, and the spec of one row from each replica."""
    layers, rows, *rest = placed.spec
    return tuple(name for name in axis_names(rows) if name != "dp"), PartitionSpec(layers, "dp", *rest)


def _place_in(part: Array, row: Array, row_axes: tuple[str, ...]) -> tuple[Array, Array]:
    """Return the index of a replica's row in this device's part of an array, and whether the row is there at all."""
    count = part.shape[1]
    index = row[0] - count * jax.lax.axis_index(row_axes) if row_axes else row[0]
    return index.clip(0, count - 1), (index >= 0) & (index < count)


def cache_specs(arch: Architecture, size: CacheSize) -> dict[str, dict[str, StateSpec]]:
    specs = {}
    for kind, depths in arch.depths.items():
        if state := kind.state_specs(size):
            specs[kind.name] = {name: _stacked(spec, len(depths)) for name, spec in state.items()}
    if arch.encoder:
        specs[ENCODER_ENTRY] = {"is_source": _stacked(StateSpec((size.rows, size.slots), ("rows", None), "bool"), 1)}
    if arch.vision and arch.vision.rope_axes:
        specs[IMAGES_ENTRY] = {"lag": _stacked(StateSpec((size.rows,), ("batch",), "int32"), 1)}
    return specs


def _stacked(spec: StateSpec, layers: int) -> StateSpec:
    return StateSpec((layers, *spec.shape), (None, *spec.axes), spec.dtype)
