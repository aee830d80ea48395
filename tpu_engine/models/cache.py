"""The sampler's keys and values. A token's slot is its position, so rows may be at different lengths."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

from tpu_engine.models.architecture import Architecture
from tpu_engine.sharding import constrain


class Buffer(NamedTuple):
    values: Array  # [layers, batch, kv heads, slots, dim]
    scales: Array | None  # With int8 values: one for each vector.

    def write(self, layer: Array, positions: Array, x: Array) -> "Buffer":
        where = (layer, jnp.arange(len(x))[:, None], slice(None), positions)
        if self.scales is None:
            return Buffer(self.values.at[where].set(x), None)
        scale = jnp.maximum(jnp.abs(x).max(-1, keepdims=True).astype(jnp.float32), 1e-8) / 127
        return Buffer(
            self.values.at[where].set(jnp.round(x / scale).astype(jnp.int8)), self.scales.at[where].set(scale)
        )

    def read(self, layer: Array, dtype: DTypeLike) -> Array:
        return self.values[layer] if self.scales is None else (self.values[layer] * self.scales[layer]).astype(dtype)


class Cache(NamedTuple):
    keys: Buffer
    values: Buffer
    # With an encoder: which slots hold the source's keys and values for cross-attention. It is shaped like a buffer.
    source: Array | None = None

    def write(self, layer: Array, positions: Array, k: Array, v: Array) -> "Cache":
        """A position past the last slot writes nothing."""
        return self._replace(keys=self.keys.write(layer, positions, k), values=self.values.write(layer, positions, v))


def empty_cache(arch: Architecture, mesh: Mesh, rows: int, slots: int, dtype: DTypeLike) -> Cache:
    def zeros(dim: int, dtype: DTypeLike) -> Array:
        return constrain(jnp.zeros((arch.layers, rows, arch.kv_heads, slots, dim), dtype), mesh, None, "batch", "heads")

    buffer = Buffer(zeros(arch.head_dim, dtype), zeros(1, jnp.float32) if dtype == jnp.int8 else None)
    return Cache(buffer, buffer, jnp.zeros((1, rows, 1, slots, 1), bool) if arch.encoder else None)
