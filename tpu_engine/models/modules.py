"""The parts that models are built from. Each takes its weights by name from a flat dictionary."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from tpu_engine.hardware.sharding import constrain, platform
from tpu_engine.models import cpu
from tpu_engine.models.architecture import Dropout, Stack
from tpu_engine.models.dropout import dropout
from tpu_engine.models.layers.kind import LayerKind
from tpu_engine.models.lookup import look_up
from tpu_engine.models.setup import Setup, Weights

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), partial(jax.nn.gelu, approximate=True)),
}


def optional(weights: Weights, name: str) -> nnx.Param | None:
    return nnx.Param(weights[name]) if name in weights else None


def take(x: Array, places: Array) -> Array:
    """From each row, what lies at its own places."""
    return jax.vmap(lambda row, at: row[at])(x, places)


def project(x: Array, weight: Array) -> Array:
    return jnp.einsum("...i,oi->...o", x, weight.astype(x.dtype))


def soft_cap(x: Array, cap: float | None) -> Array:
    return cap * jnp.tanh(x / cap) if cap else x


def unit_rms(x: Array, eps: float) -> Array:
    """RMSNorm without a weight, in float32."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)


def dropout_rates(setup: Setup, stack: Stack) -> Dropout:
    return stack.dropout if setup.dropout else Dropout()


class Linear(nnx.Module):
    """A linear layer, with its bias and its LoRA pair if the weights have them."""

    def __init__(self, setup: Setup, weights: Weights, name: str) -> None:
        self.setup = setup
        self.name = name
        # It is cast when it is used, a layer at a time. Here, that would make a second copy of the whole stack.
        self.weight = nnx.Param(weights[f"{name}.weight"])
        self.bias = optional(weights, f"{name}.bias")
        self.lora_a = optional(weights, f"{name}.lora_A")
        self.lora_b = optional(weights, f"{name}.lora_B")

    def __call__(self, x: Array, seeds: Array | None = None) -> Array:
        weight = self.weight[...].astype(x.dtype)  # [out, in]
        if cpu.has_few_rows(x, self.setup.mesh):
            y = cpu.project_few_rows(x, weight, x.dtype)
        elif platform(self.setup.mesh) == "cpu" and len(weight) > x.shape[-1]:
            y = cpu.widen(x, weight)
        else:
            y = project(x, weight)
        if self.lora_a is not None and self.lora_b is not None:
            x = dropout(x, self.setup.lora_dropout, seeds, self.name)
            y += project(project(x, self.lora_a[...]) * self.setup.lora_scale, self.lora_b[...])
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


class Embedding(nnx.Module):
    def __init__(self, setup: Setup, weights: Weights, name: str) -> None:
        self.setup = setup
        self.weight = nnx.Param(weights[f"{name}.weight"])

    def __call__(self, ids: Array) -> Array:
        return look_up(self.weight[...], ids, self.setup.mesh, self.setup.dtype)


class Norm(nnx.Module):
    """RMSNorm or LayerNorm, as the stack says, computed in float32."""

    def __init__(self, stack: Stack, weights: Weights, name: str) -> None:
        self.centred = stack.norm.startswith("layer")
        self.plus_one = stack.norm == "rms_plus_one"
        self.eps = stack.norm_eps
        self.weight = optional(weights, f"{name}.weight")
        self.bias = optional(weights, f"{name}.bias")

    def __call__(self, x: Array) -> Array:
        y = x.astype(jnp.float32)
        if self.centred:
            y -= y.mean(-1, keepdims=True)
        y = unit_rms(y, self.eps)
        if self.weight is not None:
            y *= self.weight[...].astype(jnp.float32) + 1 if self.plus_one else self.weight[...]
        if self.bias is not None:
            y += self.bias[...]
        return y.astype(x.dtype)


class LayerModule(nnx.Module):
    """A layer kind's weights, by the names that the kind gave them, and the tools that its function needs.

    It is built with the weights of all the kind's layers stacked, and the scan slices it to one layer's.
    """

    def __init__(self, setup: Setup, weights: Weights, stack_prefix: str, kind: LayerKind) -> None:
        stack = setup.arch.stacks[stack_prefix]
        prefix = stack_prefix + kind.prefix
        self.setup = setup
        self.prefix = prefix
        self.rates = dropout_rates(setup, stack)
        self.linear = nnx.Dict({name: Linear(setup, weights, prefix + name) for name in kind.linears(stack.hidden)})
        self.norm = nnx.Dict({name: Norm(stack, weights, prefix + name) for name in stack.norms(kind)})
        factors = [name for name in kind.optional_factors(stack.hidden, rank=1) if prefix + name in weights]
        others = [*kind.parameters(stack.hidden), *factors]
        self.other = nnx.Dict({name: nnx.Param(weights[prefix + name]) for name in others})

    def has(self, name: str) -> bool:
        return name in self.other

    def parameter(self, name: str) -> Array:
        """One of the kind's `parameters`, in the type in which it is held."""
        return self.other[name][...]

    def constrain(self, x: Array, *axes: str | None) -> Array:
        return constrain(x, self.setup.mesh, *axes)

    def dropout(self, x: Array, rate: float, seeds: Array | None, site: str) -> Array:
        return dropout(x, rate, seeds, self.prefix + site)

    def recomputed(self, function: Callable[..., Array]) -> Callable[..., Array]:
        """Keeps only the function's inputs for the gradient, as a fused kernel would: the rest is quicker to redo."""
        return jax.checkpoint(function, prevent_cse=False) if self.setup.remat == "none" else function
