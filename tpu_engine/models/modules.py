"""The decoder's small parts. Each takes its weights by name from a flat dictionary."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Mesh

from tpu_engine.models import cpu
from tpu_engine.models.architecture import Architecture
from tpu_engine.models.dropout import dropout
from tpu_engine.sharding import constrain, platform

Weights = dict[str, Array]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), partial(jax.nn.gelu, approximate=True)),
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
    dropout: bool = True  # Whether the rates in `arch.dropout` apply in training.


def optional(weights: Weights, name: str) -> nnx.Param | None:
    return nnx.Param(weights[name]) if name in weights else None


def take(x: Array, places: Array) -> Array:
    """From each row, what lies at its own places."""
    return jax.vmap(lambda row, at: row[at])(x, places)


def project(x: Array, weight: Array) -> Array:
    return jnp.einsum("...i,oi->...o", x, weight.astype(x.dtype))


class Linear(nnx.Module):
    def __init__(self, setup: Setup, weights: Weights, name: str) -> None:
        self.setup, self.name = setup, name
        # Cast before the scan, so that the layers' gradients are stacked in the compute type too.
        self.weight = nnx.Param(weights[f"{name}.weight"].astype(setup.dtype))
        self.bias = optional(weights, f"{name}.bias")
        self.lora_a, self.lora_b = optional(weights, f"{name}.lora_A"), optional(weights, f"{name}.lora_B")

    def __call__(self, x: Array, seeds: Array | None = None) -> Array:
        weight = self.weight[...].astype(x.dtype)
        y = (cpu.widen if platform(self.setup.mesh) == "cpu" and len(weight) > x.shape[-1] else project)(x, weight)
        if self.lora_a is not None and self.lora_b is not None:
            x = dropout(x, self.setup.lora_dropout, seeds, self.name)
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
    def __init__(self, arch: Architecture, weights: Weights, name: str) -> None:
        self.kind, self.eps = arch.norm, arch.norm_eps
        self.weight, self.bias = optional(weights, f"{name}.weight"), optional(weights, f"{name}.bias")

    def __call__(self, x: Array) -> Array:
        wide = x.astype(jnp.float32)
        if self.kind.startswith("layer"):
            wide -= wide.mean(-1, keepdims=True)
        wide *= jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.eps)
        if self.weight is not None:
            wide *= self.weight[...].astype(jnp.float32) + 1 if self.kind == "rms_plus_one" else self.weight[...]
        return (wide if self.bias is None else wide + self.bias[...]).astype(x.dtype)


def soft_cap(x: Array, cap: float | None) -> Array:
    return cap * jnp.tanh(x / cap) if cap else x
