"""A layer kind is a mixer or a feed-forward part, with its weights, its function, its state and its cost.

The orchestrator reads kinds without JAX. So a kind's file imports JAX, and modules that import it, only inside the
methods that compute.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

from tpu_engine.models.spec.shapes import CacheSize, Spec, StateSpec

if TYPE_CHECKING:
    from jax import Array

    from tpu_engine.models.inputs import Cache, CacheEntry, Context, Tokens
    from tpu_engine.models.modules import LayerModule


class LayerCost(NamedTuple):
    """This is what one token costs in one layer of a kind. FLOPs are those of the forward pass."""

    weights: int  # The token is multiplied with this many weights, at two FLOPs each.
    idle_weights: int = 0  # It skips this many, such as those of the experts that it did not choose.
    token_flops: int = 0  # These FLOPs use no weights, as in a recurrent state's update.
    pair_flops: int = 0  # It spends these FLOPs on each token that it attends to.
    inner_width: int = 0  # The activations between the projections are this wide, and `tp` splits them.
    # Without remat, this many activations stay for the gradient, beside the branch's input. A float32 counts as two.
    kept_values: int = 0
    other_products: int = 0  # `dots` keeps this many, beside the outputs of the kind's `linears`.
    passing_values: int = 0  # This many more exist only while the layer is at work.
    score_heads: int = 0  # This many rows of attention scores stay too, under a kernel that makes them whole.

    def plus(self, other: LayerCost) -> LayerCost:
        return LayerCost(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))


class KernelNeeds(NamedTuple):
    """A kind asks these features of the attention kernel."""

    head_dim: int
    position_bias: bool
    soft_cap: bool
    sinks: bool = False


class KeysAndValues(NamedTuple):
    """One layer shares these with later ones. Both are [batch, length, kv heads, head_dim]."""

    k: Array
    v: Array


class LayerInput(NamedTuple):
    """One layer of a kind is called with this."""

    x: Array  # [batch, length, hidden]. It is already normalised, if the kind takes a norm.
    context: Context
    precomputed: Any  # The kind's `precompute` returned this.
    seeds: Array | None  # These dropout seeds are this layer's own.
    depth: Array  # This is the layer's number in the model.
    # This is its number among the layers of its kind, and the first index into the kind's cache entry.
    kind_index: Array
    # It is none unless sampling. Then each row goes on from its state there, and padding must leave that as it is.
    cache: Cache | None
    # Each kind that shares keys and values has those of its last layer so far here, under its name.
    shared_kv: dict[str, KeysAndValues]


class LayerOutput(NamedTuple):
    y: Array  # [batch, length, hidden]. The stack adds it to the residual stream.
    cache: Cache | None  # This is the input's cache, with this layer's state written.
    statistics: Array | None = None  # [batch, length, *statistics_shape]. The kind's `penalty` reads them.
    shared_kv: KeysAndValues | None = None


@dataclass(frozen=True, kw_only=True)
class LayerKind(ABC):
    """A kind is one residual branch of a layer. Layers whose kinds are equal have their weights in one stack."""

    role: ClassVar[str]
    """The role names the branch's norms, as in `attn_norm`, and its dropout."""

    inner_norm_eps: ClassVar[float | None] = None
    """If this is set, the kind's own `norms` use it in place of the model's epsilon."""

    unadapted: ClassVar[tuple[str, ...]] = ()
    """LoRA leaves these of the `linears` alone, since PEFT would refuse the adapter."""

    takes_normed_input: ClassVar[bool] = True
    """If this is false, the kind is given the residual stream without a norm."""

    is_branch: ClassVar[bool] = True
    """If this is false, the kind's output replaces the residual stream, and the stack adds no norms."""

    prefix: str = ""
    """A prefix such as `dense.` starts the weights' names.

    It tells apart kinds of one model whose names would clash.
    """

    biased: tuple[str, ...] = ()
    """The linear layers of these names have a bias."""

    @property
    def name(self) -> str:
        """The kind's name is unique in its model, and is the key of its entry in the cache."""
        return self.prefix + self.role

    def linears(self, hidden: int) -> dict[str, Spec]:
        """Describe the linear layers, which LoRA can adapt. Kernels are [out, in], as PyTorch stores them."""
        return {}

    def norms(self, hidden: int) -> dict[str, int]:
        """Give the width of each norm inside the branch. The stack adds those around it."""
        return {}

    def parameters(self, hidden: int) -> dict[str, Spec]:
        """Describe the weights that are neither linear layers nor norms, under names like `module.leaf`."""
        return {}

    def optional_factors(self, hidden: int, rank: int) -> dict[str, Spec]:
        """Describe the pairs with which LoRA can adapt the kind's `parameters`, as it can the experts."""
        return {}

    def initial_values(self) -> dict[str, float | tuple[float, ...]]:
        """Give the values of the `parameters` that do not start at random in a model from scratch."""
        return {}

    def constants(self) -> tuple[str, ...]:
        """Name those of the `parameters` that never train."""
        return ()

    def shared_kv_shape(self) -> tuple[int, int] | None:
        """Give the number and the size of the heads, if later layers reuse this kind's keys and values."""
        return None

    def state_specs(self, size: CacheSize) -> dict[str, StateSpec]:
        """Describe what one layer keeps between tokens while sampling."""
        return {}

    def state_in(self, cache: Cache, kind_index: Array) -> CacheEntry:
        """Return one layer's state, for a kind that reads and replaces all of it at each token."""
        return {name: x[kind_index] for name, x in cache[self.name].items()}

    def with_state(self, cache: Cache, kind_index: Array, state: CacheEntry) -> Cache:
        """Return the cache with one layer's state replaced."""
        return cache | {self.name: {name: x.at[kind_index].set(state[name]) for name, x in cache[self.name].items()}}

    def tp_heads(self) -> int | None:
        """Give the number of heads that the mesh's `tp` axis must divide."""
        return None

    def kernel_needs(self) -> KernelNeeds | None:
        """Say what the attention kernel must support, or return None if the kind uses no such kernel."""
        return None

    @abstractmethod
    def cost(self, hidden: int) -> LayerCost:
        """Count a token's FLOPs and activations, for MFU, plans and the choice of remat."""

    def precompute(self, context: Context) -> Any:
        """Compute what all the layers of this kind share, once before the scan."""
        return None

    @abstractmethod
    def apply(self, module: LayerModule, inputs: LayerInput) -> LayerOutput:
        """Compute the branch's output. `module` holds one layer's weights."""

    def statistics_shape(self) -> tuple[int, ...] | None:
        """Give the shape of a token's statistics, for a kind that adds a penalty to the training loss."""
        return None

    def penalty(self, statistics: Array, tokens: Tokens) -> Array:
        """Return each token's penalty, [batch, length], from the mean of the statistics of the kind's layers."""
        raise NotImplementedError


Kind = TypeVar("Kind", bound=LayerKind)


def extended(kind: LayerKind, subclass: type[Kind], **added: Any) -> Kind:
    """Return a kind of a subclass, with the settings of `kind` and those that the subclass adds."""
    return subclass(**{each.name: getattr(kind, each.name) for each in fields(kind)}, **added)


def count_weights(specs: dict[str, Spec]) -> int:
    return sum(math.prod(spec.shape) for spec in specs.values())
