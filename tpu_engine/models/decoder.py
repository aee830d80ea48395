"""The one decoder. Switches in `Architecture` drive it; it never sees a `model_type`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from tpu_engine.models.architecture import STACKED
from tpu_engine.models.attention import Tokens, attend, vanilla
from tpu_engine.models.cache import Cache
from tpu_engine.models.layers import ACTIVATIONS, Embedding, Linear, Norm, Setup, Weights, rotate, rotation
from tpu_engine.sharding import constrain

REMAT_POLICIES = {"full": None, "dots": jax.checkpoint_policies.dots_with_no_batch_dims_saveable}


class Context(NamedTuple):
    """What a block needs beside the hidden states."""

    tokens: Tokens
    rotation: tuple[Array, Array]
    layer: Array
    keys: Array | None  # For dropout; None outside training.


class Block(nnx.Module):
    """Built with every layer's weights stacked; the scan hands it one layer's slice."""

    def __init__(self, setup: Setup, weights: Weights) -> None:
        self.setup = setup
        self.attn_norm, self.mlp_norm = (Norm(setup, weights, STACKED + name) for name in ("attn_norm", "mlp_norm"))
        self.q, self.k, self.v, self.o = (Linear(setup, weights, STACKED + name) for name in "qkvo")
        self.gate, self.up, self.down = (Linear(setup, weights, STACKED + name) for name in ("gate", "up", "down"))

    def __call__(self, x: Array, context: Context, cache: Cache | None) -> tuple[Array, Cache | None]:
        attended, cache = self.attention(self.attn_norm(x), context, cache)
        x = constrain(x + attended, self.setup.mesh, "batch", "length", None)
        x += self.mlp(self.mlp_norm(x), context.keys)
        return constrain(x, self.setup.mesh, "batch", "length", None), cache

    def attention(self, x: Array, context: Context, cache: Cache | None) -> tuple[Array, Cache | None]:
        setup, (tokens, turn, layer, keys) = self.setup, context
        q, k, v = (
            constrain(
                linear(x, keys).reshape(*x.shape[:2], -1, setup.arch.head_dim), setup.mesh, "batch", "length", "heads"
            )
            for linear in (self.q, self.k, self.v)
        )
        q, k = (rotate(q, *turn) * setup.arch.head_dim**-0.5).astype(x.dtype), rotate(k, *turn).astype(x.dtype)
        if cache is not None:
            cache = Cache(cache.keys.write(layer, tokens.positions, k), cache.values.write(layer, tokens.positions, v))
        if cache is not None and x.shape[1] == 1:
            k, v = cache.keys.read(layer, x.dtype), cache.values.read(layer, x.dtype)
            out = vanilla(q, k, v, jnp.arange(k.shape[2]) <= tokens.positions[..., None])
        else:
            out = attend(q, k, v, tokens, setup.attention, setup.mesh)
        return self.o(out.reshape(*x.shape[:2], -1), keys), cache

    def mlp(self, x: Array, keys: Array | None) -> Array:
        inner = ACTIVATIONS[self.setup.arch.activation](self.gate(x, keys)) * self.up(x, keys)
        return self.down(constrain(inner, self.setup.mesh, "batch", "length", "mlp"), keys)


class Head(nnx.Module):
    """Hidden states to float32 logits. Only the scorer and the sampler call it, on a few positions at a time."""

    def __init__(self, setup: Setup, weights: Weights) -> None:
        weight = weights[f"{setup.arch.head}.weight"]
        self.weight = nnx.Param(constrain(weight.astype(setup.dtype), setup.mesh, "vocab", None))

    def __call__(self, hidden: Array) -> Array:
        return jnp.einsum("...d,vd->...v", hidden, self.weight[...], preferred_element_type=jnp.float32)


class Decoder(nnx.Module):
    """Cheap to build: make one inside the compiled function, from the weights that it was given."""

    def __init__(self, setup: Setup, weights: Weights) -> None:
        self.setup = setup
        self.embed = Embedding(setup, weights, "embed")
        self.blocks = Block(setup, weights)
        self.norm = Norm(setup, weights, "norm")
        self.head = Head(setup, weights)

    def __call__(self, tokens: Tokens, key: Array | None = None) -> Array:
        """Final hidden states, [batch, length, hidden]. A `key` turns dropout on."""
        return self.forward(tokens, key, None)[0]

    def forward(self, tokens: Tokens, key: Array | None, cache: Cache | None) -> tuple[Array, Cache | None]:
        """With a cache, rows of one token attend to it, and longer rows fill it from its start."""
        setup = self.setup
        turn = rotation(setup.arch.rope, tokens.positions)
        # Dropout is drawn from a token's id and position, which no packing, sharing or sharding changes.
        identity = (tokens.positions * setup.arch.vocab + tokens.ids).astype(jnp.uint32)
        fold_each = jax.vmap(jax.vmap(jax.random.fold_in, (None, 0)), (None, 0))

        def layer(carry: tuple[Array, Cache | None], sliced: tuple[Block, Array]) -> tuple[Any, None]:
            block, index = sliced
            keys = None if key is None else fold_each(jax.random.fold_in(key, index), identity)
            return block(carry[0], Context(tokens, turn, index, keys), carry[1]), None

        body: Any = layer
        if setup.remat != "none":
            body = jax.checkpoint(layer, policy=REMAT_POLICIES[setup.remat], prevent_cse=False)
        x = self.embed(tokens.ids)
        (x, cache), _ = jax.lax.scan(body, (x, cache), (self.blocks, jnp.arange(setup.arch.layers)))
        return self.norm(x), cache
