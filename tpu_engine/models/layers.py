"""The decoder's small parts. Each takes its weights by name from a flat dictionary."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Mesh

from tpu_engine.models.architecture import Architecture
from tpu_engine.models.rope import Rope
from tpu_engine.sharding import constrain

Weights = dict[str, Array]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_pytorch_tanh": partial(jax.nn.gelu, approximate=True),
}


@dataclass(frozen=True)
class Setup:
    """Everything about a model but its weights. It is hashable, so compiled functions take it as static."""

    arch: Architecture
    mesh: Mesh
    dtype: str = "float32"
    attention: str = "vanilla"
    remat: str = "none"
    lora_scale: float = 1.0
    lora_dropout: float = 0.0


def _param(weights: Weights, name: str) -> nnx.Param | None:
    return nnx.Param(weights[name]) if name in weights else None


def project(x: Array, weight: Array) -> Array:
    return jnp.einsum("...i,oi->...o", x, weight.astype(x.dtype))


def dropout(x: Array, rate: float, keys: Array, site: str) -> Array:
    """`keys` has one key a token, so the mask follows the token through any layout."""
    salt = zlib.crc32(site.encode())
    draw = jax.vmap(jax.vmap(lambda key: jax.random.bernoulli(jax.random.fold_in(key, salt), rate, x.shape[2:])))
    return jnp.where(draw(keys), 0, x / (1 - rate))


class Linear(nnx.Module):
    def __init__(self, setup: Setup, weights: Weights, name: str) -> None:
        self.setup, self.name = setup, name
        self.weight = nnx.Param(weights[f"{name}.weight"])
        self.bias = _param(weights, f"{name}.bias")
        self.lora_a, self.lora_b = _param(weights, f"{name}.lora_A"), _param(weights, f"{name}.lora_B")

    def __call__(self, x: Array, keys: Array | None = None) -> Array:
        y = project(x, self.weight[...])
        if self.lora_a is not None and self.lora_b is not None:
            if keys is not None and self.setup.lora_dropout:
                x = dropout(x, self.setup.lora_dropout, keys, self.name)
            y += project(project(x, self.lora_a[...]) * self.setup.lora_scale, self.lora_b[...])
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


class Embedding(nnx.Module):
    def __init__(self, setup: Setup, weights: Weights, name: str) -> None:
        self.setup = setup
        self.weight = nnx.Param(weights[f"{name}.weight"])

    def __call__(self, ids: Array) -> Array:
        table, mesh, dtype = self.weight[...], self.setup.mesh, self.setup.dtype
        if mesh.size == 1:
            return table[ids].astype(dtype)
        # The compiler shards a product well, and a gather from a sharded table only by replicating its result.
        chosen = constrain(jax.nn.one_hot(ids, len(table), dtype=dtype), mesh, "batch", "length", "vocab")
        exact = "highest" if dtype == "float32" else None
        return constrain(jnp.matmul(chosen, table.astype(dtype), precision=exact), mesh, "batch", "length", None)


class Norm(nnx.Module):
    def __init__(self, setup: Setup, weights: Weights, name: str) -> None:
        self.eps = setup.arch.norm_eps
        self.weight = nnx.Param(weights[f"{name}.weight"])

    def __call__(self, x: Array) -> Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.eps)
        return (wide * self.weight[...]).astype(x.dtype)


def rotation(rope: Rope, positions: Array) -> tuple[Array, Array]:
    """Cosines and sines, each [batch, length, 1, pairs]."""
    angles = positions[..., None, None] * jnp.array(rope.frequencies, jnp.float32)
    return jnp.cos(angles) * rope.amplitude, jnp.sin(angles) * rope.amplitude


def rotate(x: Array, cos: Array, sin: Array) -> Array:
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
