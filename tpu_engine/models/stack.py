"""A transformer block, and a scanned stack of them. The decoder, T5's encoder and the vision tower are each one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from tpu_engine.models.architecture import Dropout, linears, norms, stacks
from tpu_engine.models.attention_kernels import Rules, Tokens, attend, vanilla
from tpu_engine.models.cache import Cache
from tpu_engine.models.dropout import dropout, fold
from tpu_engine.models.layers.experts import Mixture
from tpu_engine.models.modules import ACTIVATIONS, Linear, Norm, Setup, Weights
from tpu_engine.models.positions import Turn, rotate
from tpu_engine.sharding import constrain

REMAT_POLICIES = {"full": None, "dots": jax.checkpoint_policies.dots_with_no_batch_dims_saveable}


class View(NamedTuple):
    """What a layer's attention looks at."""

    tokens: Tokens
    rules: Rules
    turn: Turn | None = None


class Context(NamedTuple):
    """What a block needs beside the hidden states."""

    view: View
    seeds: Array | None  # For dropout; None outside training.
    windowed: View | None = None  # What layers with a window look at, if their rotation or segments differ.
    cross: View | None = None
    encoded: Array | None = None  # What `cross` looks at, unless the cache holds it.


class State(NamedTuple):
    x: Array
    cache: Cache | None = None
    usage: Array | None = None  # With experts: `Mixture`'s figures, summed over the layers so far.


class Block(nnx.Module):
    """Built with every layer's weights stacked; the scan hands it one layer's slice."""

    def __init__(self, setup: Setup, weights: Weights, prefix: str) -> None:
        self.setup, self.prefix, self.arch = setup, prefix, stacks(setup.arch)[prefix]
        self.rates = self.arch.dropout if setup.dropout else Dropout()
        self.linear = nnx.Dict({name: Linear(setup, weights, prefix + name) for name in linears(self.arch)})
        self.norm = nnx.Dict({name: Norm(self.arch, weights, prefix + name) for name in norms(self.arch)})
        self.mixture = Mixture(setup, weights) if self.arch.experts else None

    def __call__(self, state: State, context: Context, layer: Array) -> State:
        (x, cache, usage), kind, seeds = state, self.arch.block, context.seeds

        def before(name: str, x: Array) -> Array:
            return x if kind == "post" else self.fused(Norm.__call__)(self.norm[f"{name}_norm"], x)

        def add(name: str, x: Array, y: Array) -> Array:
            y = self.norm[f"{name}_out_norm"](y) if kind == "sandwich" else y
            x += dropout(y, self.rates.residual, seeds, self.prefix + name)
            x = self.norm[f"{name}_norm"](x) if kind == "post" else x
            return constrain(x, self.setup.mesh, "batch", "length", None)

        normed = before("attn", x)
        y, cache = self.attention(normed, context.view, seeds, cache, layer)
        x = add("attn", x, y)
        if context.cross:
            y, cache = self.cross_attention(before("cross", x), context.encoded, context.cross, seeds, cache, layer)
            x = add("cross", x, y)
        if kind != "shared":
            normed = before("mlp", state.x if kind == "parallel" else x)
        if self.mixture is None:
            return State(add("mlp", x, self.mlp(normed, seeds)), cache)
        y, used = self.mixture(normed)
        return State(add("mlp", x, y), cache, None if usage is None else usage + used)

    def attention(
        self, x: Array, view: View, seeds: Array | None, cache: Cache | None, layer: Array
    ) -> tuple[Array, Cache | None]:
        arch, (q, k, v) = self.arch, self.qkv(x, seeds)
        if arch.qk_norm:
            q, k = self.norm["q_norm"](q), self.norm["k_norm"](k)
        if view.turn and arch.rope:
            q, k = (rotate(part, view.turn, arch.rope.interleaved) for part in (q, k))
        scale = (arch.query_scale or arch.head_dim**-0.5) / (layer + 1 if arch.scale_by_depth else 1)
        q, k = (q * scale).astype(x.dtype), k.astype(x.dtype)
        if cache is not None:
            cache = cache.write(layer, view.tokens.positions, k, v)
        out = self.look(q, None if cache is not None and x.shape[1] == 1 else (k, v), view, seeds, cache, layer)
        return self.linear["o"](out, seeds), cache

    def cross_attention(
        self, x: Array, encoded: Array | None, view: View, seeds: Array | None, cache: Cache | None, layer: Array
    ) -> tuple[Array, Cache | None]:
        """The source's keys and values lie in the cache's slots for the source, which the decoder has no use for."""
        pair = None
        if encoded is not None:
            theirs = None if view.rules.key_seeds is None else fold(view.rules.key_seeds, layer)
            pair = self.heads("cross_k", encoded, theirs), self.heads("cross_v", encoded, theirs)
            if cache is not None and (source := view.rules.keys):
                slots = jnp.where(source.segments > 0, source.positions, cache.keys.values.shape[3])
                cache = cache.write(layer, slots, *pair)
        out = self.look(self.heads("cross_q", x, seeds), pair, view, seeds, cache, layer)
        return self.linear["cross_o"](out, seeds), cache

    def look(
        self, q: Array, pair: tuple[Array, Array] | None, view: View, seeds: Any, cache: Cache | None, layer: Array
    ) -> Array:
        """At the keys and values in `pair`, or else at the cache's."""
        rules = view.rules._replace(cap=self.arch.score_cap, dropout=self.rates.attention, seeds=seeds)
        if pair:
            out = attend(q, *pair, view.tokens, self.setup.attention, self.setup.mesh, rules)
        else:
            assert cache is not None
            out = vanilla(q, cache.keys.read(layer, q.dtype), cache.values.read(layer, q.dtype), view.tokens, rules)
        return out.reshape(*q.shape[:2], -1)

    def heads(self, name: str, x: Array, seeds: Array | None) -> Array:
        y = self.linear[name](x, seeds).reshape(*x.shape[:2], -1, self.arch.head_dim)
        return constrain(y, self.setup.mesh, "batch", "length", "heads")

    def qkv(self, x: Array, seeds: Array | None) -> list[Array]:
        arch = self.arch
        if arch.fused == "no":
            return [self.heads(name, x, seeds) for name in "qkv"]
        groups, y = arch.kv_heads if arch.fused == "grouped" else 1, self.heads("qkv", x, seeds)
        y = y.clip(-arch.qkv_clip, arch.qkv_clip) if arch.qkv_clip else y
        ends = [arch.heads // groups, (arch.heads + arch.kv_heads) // groups]
        parts = jnp.split(y.reshape(*x.shape[:2], groups, -1, arch.head_dim), ends, axis=3)
        flat = (part.reshape(*x.shape[:2], -1, arch.head_dim) for part in parts)
        return [constrain(part, self.setup.mesh, "batch", "length", "heads") for part in flat]

    def mlp(self, x: Array, seeds: Array | None) -> Array:
        def finish(down: Linear, up: Array, gate: Array | None) -> Array:
            activate = ACTIVATIONS[self.arch.activation]
            inner = activate(up) if gate is None else activate(gate) * up
            inner = dropout(inner, self.rates.inner, seeds, self.prefix + "inner")
            return down(constrain(inner, self.setup.mesh, "batch", "length", "mlp"), seeds)

        up, gate = self.linear["up"](x, seeds), self.linear["gate"](x, seeds) if self.arch.gated else None
        return self.fused(finish)(self.linear["down"], up, gate)

    def fused(self, function: Callable[..., Array]) -> Callable[..., Array]:
        """Keeps only its inputs for the gradient, as a fused kernel would: the rest is quicker to redo."""
        return jax.checkpoint(function, prevent_cse=False) if self.setup.remat == "none" else function


def run_stack(blocks: Block, state: State, context: Context) -> State:
    arch, remat = blocks.arch, blocks.setup.remat

    def layer(state: State, sliced: tuple[Block, Array]) -> tuple[State, None]:
        (block, index), view = sliced, context.view
        full = jnp.isin(index, jnp.array(arch.full_layers)) if arch.full_layers else None
        if other := context.windowed:
            both = (view.turn, view.tokens.segments), (other.turn, other.tokens.segments)
            turn, segments = both[1] if full is None else jax.tree.map(lambda a, b: jnp.where(full, a, b), *both)
            view = View(view.tokens._replace(segments=segments), view.rules, turn)
        view = view._replace(rules=view.rules._replace(window=arch.window, full=full))
        seeds = None if context.seeds is None else fold(context.seeds, index)
        return block(state, context._replace(view=view, seeds=seeds), index), None

    body: Any = layer if remat == "none" else jax.checkpoint(layer, policy=REMAT_POLICIES[remat], prevent_cse=False)
    return jax.lax.scan(body, state, (blocks, jnp.arange(arch.layers)))[0]
