"""A stack of layers runs group by group, as a scan over the group's repeats with its pattern unrolled."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from tpu_engine.models import streams
from tpu_engine.models.dropout import fold
from tpu_engine.models.inputs import Cache, Context
from tpu_engine.models.layers.kind import KeysAndValues, LayerInput, LayerKind
from tpu_engine.models.modules import LayerModule, Linear, Norm, dropout_rates
from tpu_engine.models.remat import with_remat
from tpu_engine.models.setup import Setup, Weights
from tpu_engine.models.spec.stacks import Layer, LayerGroup
from tpu_engine.models.stacked import InStack


class Carry(NamedTuple):
    """This state passes from layer to layer."""

    x: Array  # [batch, length, hidden], or [batch, length, streams, hidden]
    cache: Cache | None = None
    statistics: dict[str, Array] | None = None  # Each kind's statistics are summed over its layers so far.
    shared_kv: dict[str, KeysAndValues] | None = None


class LayerSlice(NamedTuple):
    """The scan hands this to one layer. The modules and the places are keyed by the kind's name."""

    depth: Array
    modules: dict[str, LayerModule]  # They hold the trained weights of the whole repeat.
    places: dict[str, int | None]  # The layer has this place among those, or None if it is the only one.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Unscanned:
    """In a scan's input, this names a stack that the layers read in place."""

    name: str = field(metadata={"static": True})


class LayerStack(nnx.Module):
    """This module runs the layers whose weights start with `prefix`.

    The weights named in `trained` go through the scan, which stacks their gradients. The others stay whole outside it,
    since a group's part of a stack would be a copy.
    """

    def __init__(self, setup: Setup, weights: Weights, prefix: str, trained: Collection[str]) -> None:
        self.remat = setup.remat
        self.mesh = setup.mesh
        self.stack = setup.arch.stacks[prefix]
        self.unscanned = nnx.data({name: x for name, x in weights.items() if name not in trained})
        scanned: Any = weights | {name: _Unscanned(name) for name in self.unscanned}
        self.by_kind = nnx.Dict({kind.name: _layer_module(setup, scanned, prefix, kind) for kind in self.stack.depths})

    def __call__(self, carry: Carry, context: Context) -> Carry:
        return self.after_each_group(carry, context)[-1]

    def after_each_group(self, carry: Carry, context: Context) -> list[Carry]:
        precomputed = {kind.name: kind.precompute(context) for kind in self.stack.depths}
        shared_kv = {}
        for kind in self.stack.depths:
            if shape := kind.shared_kv_shape():
                zeros = jnp.zeros(carry.x.shape[:2] + shape, carry.x.dtype)
                shared_kv[kind.name] = KeysAndValues(zeros, zeros)
        carry = carry._replace(shared_kv=shared_kv)
        first_depth = 0
        found = []
        for group in self.stack.groups:
            carry = self._run_group(group, first_depth, context, precomputed, carry)
            first_depth += len(group.pattern) * group.repeats
            found.append(carry)
        return found

    def _run_group(
        self, group: LayerGroup, first_depth: int, context: Context, precomputed: dict[str, Any], carry: Carry
    ) -> Carry:
        # A kind's weights are stacked over the whole model. This group has `each` of them in every repeat.
        first = Counter(kind.name for layer in self.stack.layers[:first_depth] for kind in layer)
        each = Counter(kind.name for layer in group.pattern for kind in layer)
        by_repeat = {
            name: jax.tree.map(partial(_by_repeat, first[name], group.repeats, count), self.by_kind[name])
            for name, count in each.items()
        }

        # Only a loop keeps the compiler from fetching and recomputing several layers at once. So others get barriers.
        is_unrolled = len(group.pattern) > 1 or group.repeats == 1

        def run_pattern(carry: Carry, scanned: tuple[Array, dict[str, LayerModule]]) -> tuple[Carry, None]:
            repeat, modules = scanned
            used: Counter[str] = Counter()
            for place, layer in enumerate(group.pattern):
                names = [kind.name for kind in layer]
                own = LayerSlice(
                    depth=first_depth + repeat * len(group.pattern) + place,
                    modules=modules,
                    places={name: used[name] if each[name] > 1 else None for name in names},
                )
                kind_indices = {name: first[name] + repeat * each[name] + used[name] for name in names}
                used.update(names)
                if is_unrolled:
                    x, kind_indices = jax.lax.optimization_barrier((carry.x, kind_indices))
                    carry = carry._replace(x=x)
                run_layer = partial(self._run_layer, layer, context, precomputed, own)
                carry = with_remat(run_layer, self.remat, barrier=is_unrolled)(kind_indices, carry)
            return carry, None

        carry, _ = jax.lax.scan(run_pattern, carry, (jnp.arange(group.repeats), by_repeat))
        return carry

    def _of_layer(self, module: LayerModule, index: Array, place: int | None) -> LayerModule:
        """Point a repeat's module at the layer that has this `index` among its kind, and this `place` in the repeat."""

        def of_weight(weight: Any) -> Any:
            if isinstance(weight, _Unscanned):
                return InStack(self.unscanned[weight.name], index, self.mesh, is_trained=False)
            return weight if place is None else InStack(weight, place, self.mesh, is_trained=True)

        return jax.tree.map(of_weight, module, is_leaf=lambda weight: isinstance(weight, _Unscanned))

    def _run_layer(
        self,
        layer: Layer,
        context: Context,
        precomputed: dict[str, Any],
        own: LayerSlice,
        kind_indices: dict[str, Array],
        carry: Carry,
    ) -> Carry:
        block = self.stack.block
        seeds = None if context.seeds is None else fold(context.seeds, own.depth)
        x, cache, statistics, _ = carry
        shared_kv = dict(carry.shared_kv or {})
        for place, kind in enumerate(layer):
            kind_index = kind_indices[kind.name]
            module = self._of_layer(own.modules[kind.name], kind_index, own.places[kind.name])
            norm_name = f"{kind.role}_norm"
            if block in ("post", "output") or not kind.takes_normed_input:
                branch_input = x
            elif block != "shared" or place == 0:
                unnormed = carry.x if block == "parallel" else x
                branch_input = module.norm[norm_name](unnormed)

            streams_input = branch_input
            if self.stack.streams:
                branch_input = streams.read(module.linear, kind.role, streams_input, seeds)

            inputs = LayerInput(
                branch_input, context, precomputed[kind.name], seeds, own.depth, kind_index, cache, shared_kv
            )
            output = kind.apply(module, inputs)
            y = output.y
            cache = output.cache
            if statistics and kind.name in statistics:
                assert output.statistics is not None
                statistics = statistics | {kind.name: statistics[kind.name] + output.statistics}
            if output.shared_kv:
                shared_kv[kind.name] = output.shared_kv
            if not kind.is_branch:
                x = y
                continue

            if block in ("sandwich", "output"):
                y = module.norm[f"{kind.role}_out_norm"](y)
            if self.stack.streams:
                y = streams.spread(module.linear, kind.role, streams_input, y, seeds)
            x += module.dropout(y, module.rates.residual, seeds, kind.role)
            if block == "post":
                x = module.norm[norm_name](x)
            x = module.constrain(x, "batch", "length", None)
        if context.after_layers is not None:
            x += jnp.take(context.after_layers, own.depth, axis=2, mode="fill", fill_value=0)
        return Carry(x, cache, statistics, shared_kv)


def _layer_module(setup: Setup, weights: Weights, stack_prefix: str, kind: LayerKind) -> LayerModule:
    """Build the modules that a kind declares, from the stacked weights of all its layers."""
    stack = setup.arch.stacks[stack_prefix]
    prefix = stack_prefix + kind.prefix
    linear = {name: Linear(setup, weights, prefix + name, spec.axes) for name, spec in stack.linears(kind).items()}
    norm = {
        name: Norm(stack.norm_settings(kind, name), weights, prefix + name, recomputed=setup.remat == "none")
        for name in stack.norms(kind)
    }
    factors = [name for name in kind.optional_factors(stack.hidden, rank=1) if prefix + name in weights]
    other = {name: nnx.Param(weights[prefix + name]) for name in [*kind.parameters(stack.hidden), *factors]}
    return LayerModule(setup, prefix, dropout_rates(setup, stack), linear, norm, other)


def _by_repeat(first: int, repeats: int, each: int, stacked: Array) -> Array:
    """Return a group's part of a stacked weight, as [repeats, each, ...], or as [repeats, ...] if `each` is 1."""
    part = stacked[first : first + repeats * each]
    return part if each == 1 else part.reshape(repeats, each, *part.shape[1:])
