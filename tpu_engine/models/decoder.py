"""The one decoder. Switches in `Architecture` drive it; it never sees a `model_type`."""

from functools import partial

import jax.numpy as jnp
from flax import nnx
from jax import Array

from tpu_engine.models.architecture import STACKED
from tpu_engine.models.attention_kernels import Rules, Tokens
from tpu_engine.models.cache import Cache
from tpu_engine.models.dropout import dropout, token_seeds
from tpu_engine.models.encoder import SourceEncoder, put_back
from tpu_engine.models.layers.experts import imbalance
from tpu_engine.models.modules import Embedding, Linear, Norm, Setup, Weights, optional, soft_cap
from tpu_engine.models.positions import alibi_bias, rotation
from tpu_engine.models.stack import Block, Context, State, View, run_stack
from tpu_engine.models.vision import Tower
from tpu_engine.sharding import constrain


class Head(nnx.Module):
    """Hidden states to float32 logits. It is for a few positions at a time: the scorer works in tiles."""

    def __init__(self, setup: Setup, weights: Weights) -> None:
        self.setup, arch = setup, setup.arch
        self.weight = nnx.Param(weights[f"{arch.head}.weight"])
        self.bias = None if arch.scores else optional(weights, "head.bias")
        self.cap = None if arch.scores else arch.logit_cap

    def __call__(self, hidden: Array) -> Array:
        weight = constrain(self.weight[...].astype(self.setup.dtype), self.setup.mesh, "vocab", None)
        logits = jnp.einsum("...d,vd->...v", hidden, weight, preferred_element_type=jnp.float32)
        return soft_cap(logits if self.bias is None else logits + self.bias[...], self.cap)


class Decoder(nnx.Module):
    """Cheap to build: make one inside the compiled function, from the weights that it was given."""

    def __init__(self, setup: Setup, weights: Weights) -> None:
        self.setup, arch = setup, setup.arch
        self.embed = Embedding(setup, weights, "embed")
        self.positions = Embedding(setup, weights, "positions") if arch.max_positions else None
        self.project_in = Linear(setup, weights, "project_in") if arch.embed_dim else None
        self.tower = Tower(setup, weights) if arch.vision else None
        self.encoder = SourceEncoder(setup, weights) if arch.encoder else None
        self.blocks = Block(setup, weights, STACKED)
        self.norm = Norm(arch, weights, "norm") if arch.final_norm else None
        self.project_out = Linear(setup, weights, "project_out") if arch.embed_dim else None
        self.head = Head(setup, weights)

    def __call__(self, tokens: Tokens, key: Array | None = None) -> Array:
        """Final hidden states, [batch, length, hidden]. A `key` turns dropout on."""
        return self.forward(tokens, key, None)[0]

    def forward(self, tokens: Tokens, key: Array | None, cache: Cache | None) -> tuple[Array, Cache | None]:
        """With a cache, rows of one token attend to it, and longer rows fill it from its start."""
        return self._run(tokens, key, cache, None)[:2]

    def with_penalty(self, tokens: Tokens, key: Array | None) -> tuple[Array, Array]:
        """Hidden states, and for each token the weighted balancing loss of its sequence: 0 without experts."""
        arch = self.setup.arch
        if not (arch.experts and arch.experts.balance):
            return self(tokens, key), jnp.zeros(tokens.ids.shape)
        hidden, _, usage = self._run(tokens, key, None, jnp.zeros((*tokens.ids.shape, 2, arch.experts.number)))
        assert usage is not None
        return hidden, arch.experts.balance * imbalance(usage / arch.layers, tokens)

    def _run(self, tokens: Tokens, key: Array | None, cache: Cache | None, usage: Array | None) -> State:
        arch, rates, seeds = self.setup.arch, self.blocks.rates, token_seeds(key, tokens.ids, tokens.positions)
        x, turns = self._embed(tokens), tokens.positions[..., None]
        if self.tower is not None and tokens.images:
            x, turns = self.tower(x, tokens, tokens.images, key)
        x = dropout(x, rates.embedding, seeds, "embed")

        rules = Rules(bias=partial(alibi_bias, arch.alibi, arch.head_dim) if arch.alibi else None)
        if cache is not None and x.shape[1] == 1:
            slots = jnp.arange(cache.keys.values.shape[3])[None]
            tokens = tokens._replace(segments=jnp.ones_like(tokens.segments))
            rules = rules._replace(keys=Tokens(slots, slots, jnp.ones_like(slots)))
        view = View(tokens, rules, rotation(arch.rope, turns) if arch.rope else None)
        windowed = view._replace(turn=rotation(arch.window_rope, turns)) if arch.window_rope else None
        context = Context(view, seeds, windowed)
        if self.encoder is not None:
            x, context, cache = self.encoder(x, context, cache)

        x, cache, usage = run_stack(self.blocks, State(x, cache, usage), context)
        x = dropout(x if self.norm is None else self.norm(x), rates.final, context.seeds, "final")
        x = put_back(x * arch.output_scale, tokens)
        return State(x if self.project_out is None else self.project_out(x), cache, usage)

    def _embed(self, tokens: Tokens) -> Array:
        arch = self.setup.arch
        x = self.embed(tokens.ids) * arch.embed_scale
        if self.project_in is not None:
            x = self.project_in(x)
        if self.positions is not None:  # Only padding lies past the last position.
            x += self.positions(jnp.minimum(tokens.positions, arch.max_positions - 1) + arch.position_offset)
        return x
