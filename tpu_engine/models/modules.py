"""Models are built from these modules, which take their weights by name from a flat dictionary."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Mesh, PartitionSpec
from jax.typing import DTypeLike

from tpu_engine.hardware.sharding import constrain, is_for_decoding, platform, resting_sharding, sharding
from tpu_engine.models.dropout import dropout
from tpu_engine.models.inputs import ModuleSettings
from tpu_engine.models.kernels import cpu
from tpu_engine.models.kernels.lookup import look_up
from tpu_engine.models.remat import as_product, with_remat
from tpu_engine.models.spec.block import BlockSettings, Dropout
from tpu_engine.models.spec.shapes import LIMITS
from tpu_engine.models.stacked import is_frozen, is_in_stack, value_of

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "sigmoid": jax.nn.sigmoid,
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "gelu": partial(jax.nn.gelu, approximate=False),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), partial(jax.nn.gelu, approximate=True)),
}


def optional(weights: Mapping[str, Array], name: str) -> nnx.Param | None:
    return nnx.Param(weights[name]) if name in weights else None


def take(x: Array, places: Array) -> Array:
    """Gather from each row of `x` the entries at that row's own indices."""
    return jax.vmap(lambda row, at: row[at])(x, places)


def project(x: Array, weight: Array) -> Array:
    return jnp.einsum("...i,oi->...o", x, weight.astype(x.dtype))


def project_weight(x: Array, weight: Array, axes: Sequence[str | None], mesh: Mesh, dtype: DTypeLike) -> Array:
    """Multiply `x` by a weight, [out, in], with these logical axes. On a mesh for decoding the weight does not move.

    There the input and the result are split as the weight is, so the compiler has nothing to gain by gathering it.
    """
    multiply = partial(jnp.einsum, "...i,oi->...o", preferred_element_type=dtype)
    if not is_for_decoding(mesh):
        return multiply(x, weight)
    resting = resting_sharding(mesh, weight.shape, axes)
    outputs, inputs = resting.spec

    def split(activations: Array, features: tuple[str, ...] | None) -> Array:
        (rows,) = sharding(mesh, activations.shape, ["batch"]).spec
        spec = PartitionSpec(rows, *[None] * (activations.ndim - 2), features)
        return jax.lax.with_sharding_constraint(activations, resting.update(spec=spec))

    if axes[1] == "embed":  # Otherwise the split would spread back to the residual stream, and every layer gather it.
        x = split(x, None)
    return split(multiply(split(x, inputs), jax.lax.with_sharding_constraint(weight, resting)), outputs)


def soft_cap(x: Array, cap: float | None) -> Array:
    return cap * jnp.tanh(x / cap) if cap else x


def unit_rms(x: Array, eps: float) -> Array:
    """Apply RMSNorm without a weight, in float32."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)


def dropout_rates(setup: ModuleSettings, stack: BlockSettings) -> Dropout:
    return stack.dropout if setup.dropout else Dropout()


class Linear(nnx.Module):
    """This linear layer adds a bias and a LoRA pair, and clamps its input and output, if the weights have those."""

    def __init__(
        self, setup: ModuleSettings, weights: Mapping[str, Array], name: str, axes: tuple[str | None, ...]
    ) -> None:
        self.setup = setup
        self.name = name
        self.axes = axes
        # It is cast when it is used, a layer at a time. Here, that would make a second copy of the whole stack.
        self.weight = nnx.Param(weights[f"{name}.weight"])
        self.bias = optional(weights, f"{name}.bias")
        self.lora_a = optional(weights, f"{name}.lora_A")
        self.lora_b = optional(weights, f"{name}.lora_B")
        limits = {leaf: f"{name}_limits.{leaf}" for leaf in LIMITS}
        self.limits = nnx.Dict({leaf: nnx.Param(weights[full]) for leaf, full in limits.items() if full in weights})

    def __call__(self, x: Array, seeds: Array | None = None) -> Array:
        if self.setup.remat == "none" and is_in_stack(self.weight):
            return with_remat(self._project, "full")(x, seeds)  # The gradient then reads the stack, and keeps no copy.
        return self._project(x, seeds)

    def terms(self, dtype: DTypeLike) -> list[tuple[Array, Array | None]]:
        """Return the matrix as a sum of products: of the weight and nothing, and of LoRA's B and its scaled A."""
        found: list[tuple[Array, Array | None]] = [(value_of(self.weight).astype(dtype), None)]
        if self.lora_a is not None and self.lora_b is not None:
            found.append(
                (value_of(self.lora_b).astype(dtype), value_of(self.lora_a).astype(dtype) * self.setup.lora_scale)
            )
        return found

    def _project(self, x: Array, seeds: Array | None) -> Array:
        mesh = self.setup.mesh
        x = self._clamped(x, "input")
        weight = value_of(self.weight).astype(x.dtype)  # [out, in]
        if is_frozen(self.weight) and not is_for_decoding(mesh):  # It may rest as decoding wants it.
            weight = constrain(weight, mesh, *(None if axis == "embed" else axis for axis in self.axes))
        if cpu.has_few_rows(x, mesh):
            y = cpu.project_few_rows(x, weight, x.dtype)
        elif is_for_decoding(mesh):
            y = project_weight(x, weight, self.axes, mesh, x.dtype)
        elif platform(mesh) == "cpu" and len(weight) > x.shape[-1]:
            y = cpu.widen(x, weight)
        else:
            y = project(x, weight)
        if self.lora_a is not None and self.lora_b is not None:
            x = dropout(x, self.setup.lora_dropout, seeds, self.name)
            y += project(project(x, value_of(self.lora_a)) * self.setup.lora_scale, value_of(self.lora_b))
        if self.bias is not None:
            y += value_of(self.bias).astype(y.dtype)
        return self._clamped(as_product(y), "output")

    def _clamped(self, x: Array, side: str) -> Array:
        if not self.limits:
            return x
        least, most = (value_of(self.limits[f"{side}_{end}"]).astype(x.dtype) for end in ("min", "max"))
        return x.clip(least, most)


class Embedding(nnx.Module):
    def __init__(self, setup: ModuleSettings, weights: Mapping[str, Array], name: str) -> None:
        self.setup = setup
        self.weight = nnx.Param(weights[f"{name}.weight"])

    def __call__(self, ids: Array) -> Array:
        return look_up(self.weight[...], ids, self.setup.mesh, self.setup.dtype)


class Norm(nnx.Module):
    """This norm is RMSNorm or LayerNorm, as the stack's settings say. It computes in float32.

    A weight that is wider than the input's last axis has a part for each group on the axis before.
    If it is `recomputed`, its gradient keeps the input alone, and no float32 copies.
    """

    def __init__(self, stack: BlockSettings, weights: Mapping[str, Array], name: str, recomputed: bool = False) -> None:
        self.remat = "full" if recomputed else "none"
        self.centred = stack.norm.startswith("layer")
        self.plus_one = stack.norm == "rms_plus_one"
        self.eps = stack.norm_eps
        self.weight = optional(weights, f"{name}.weight")
        self.bias = optional(weights, f"{name}.bias")

    def __call__(self, x: Array) -> Array:
        return with_remat(self._normalize, self.remat)(x)

    def _normalize(self, x: Array) -> Array:
        y = x.astype(jnp.float32)
        if self.centred:
            y -= y.mean(-1, keepdims=True)
        y = unit_rms(y, self.eps)
        if self.weight is not None:
            scale = value_of(self.weight).reshape(-1, y.shape[-1])
            if self.plus_one:
                scale = scale.astype(jnp.float32) + 1
            y *= scale
        if self.bias is not None:
            y += value_of(self.bias)
        return y.astype(x.dtype)


class LayerModule(nnx.Module):
    """This module holds a layer kind's weights under the kind's names, with the helpers that its function needs.

    It is built with the weights of all the kind's layers stacked, and the scan points it at one layer's.
    """

    def __init__(
        self,
        setup: ModuleSettings,
        prefix: str,
        rates: Dropout,
        linear: dict[str, Linear],
        norm: dict[str, Norm],
        other: dict[str, nnx.Param],
    ) -> None:
        self.setup = setup
        self.prefix = prefix
        self.rates = rates
        self.linear = nnx.Dict(linear)
        self.norm = nnx.Dict(norm)
        self.other = nnx.Dict(other)

    def has(self, name: str) -> bool:
        return name in self.other

    def parameter(self, name: str) -> Array:
        """Return one of the kind's `parameters`, in the type in which it is held."""
        return value_of(self.other[name])

    def constrain(self, x: Array, *axes: str | None) -> Array:
        return constrain(x, self.setup.mesh, *axes)

    def dropout(self, x: Array, rate: float, seeds: Array | None, site: str) -> Array:
        return dropout(x, rate, seeds, self.prefix + site)

    def recomputed(self, function: Callable[..., Array], policy: str = "full") -> Callable[..., Array]:
        """Wrap a part of a layer without remat, so that its gradient keeps as little as a fused kernel would."""
        return with_remat(function, policy) if self.setup.remat == "none" else function
