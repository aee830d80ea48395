"""Self-attention mixes tokens, and keeps its keys and values as its state while sampling."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal

from tpu_engine.errors import BadInput
from tpu_engine.models.layers.kind import (
    KernelNeeds,
    KeysAndValues,
    LayerCost,
    LayerInput,
    LayerKind,
    LayerOutput,
    count_weights,
)
from tpu_engine.models.spec.rope import Alibi, QueryGrowth, Rope
from tpu_engine.models.spec.shapes import CacheSize, Spec, StateSpec

if TYPE_CHECKING:
    from jax import Array

    from tpu_engine.models.inputs import AttentionOptions, Context, Tokens
    from tpu_engine.models.modules import LayerModule
    from tpu_engine.models.positions import RopeTable


@dataclass(frozen=True, kw_only=True)
class Attention(LayerKind):
    """This is grouped-query attention. Layers that differ only in using the window are one kind, as shapes agree."""

    role = "attn"

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None = None
    alibi: Alibi | None = None
    # A fused matrix holds q, k and v whole in turn, or each key head after its queries and before its value.
    fused: Literal["no", "whole", "grouped"] = "no"
    qk_norm: bool = False
    norms_all_heads: bool = False  # If true, the norms of q and k take all heads as one vector.
    output_gate: bool = False  # Each head of the queries' projection has a second half, which gates its output.
    sinks: bool = False
    query_growth: QueryGrowth | None = None
    unrotated_layers: tuple[int, ...] = ()  # The layers at these depths have no RoPE.
    qkv_clip: float | None = None
    query_scale: float | None = None  # The default is 1 / sqrt(head_dim).
    scale_by_depth: bool = False
    score_cap: float | None = None
    window: int | None = None
    full_layers: tuple[int, ...] = ()  # The layers at these depths do not use the window.
    window_rope: Rope | None = None  # The layers with a window use this RoPE, if theirs differs.

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise BadInput(
                f"config.json: {self.kv_heads} key and value heads do not divide {self.heads} attention heads"
            )

    def linears(self, hidden: int) -> dict[str, Spec]:
        queries = self.heads * self.head_dim
        keys = self.kv_heads * self.head_dim
        widths = {"q": queries, "k": keys, "v": keys} if self.fused == "no" else {"qkv": queries + 2 * keys}
        if self.output_gate:
            widths["q"] *= 2
        specs = {name: Spec((width, hidden), ("heads", "embed")) for name, width in widths.items()}
        return specs | {"o": Spec((hidden, queries), ("embed", "heads"))}

    def norms(self, hidden: int) -> dict[str, int]:
        if self.norms_all_heads:
            return {"q_norm": self.heads * self.head_dim, "k_norm": self.kv_heads * self.head_dim}
        return {"q_norm": self.head_dim, "k_norm": self.head_dim} if self.qk_norm else {}

    def parameters(self, hidden: int) -> dict[str, Spec]:
        return {"attn.sinks": Spec((self.heads,), (None,))} if self.sinks else {}

    def state_specs(self, size: CacheSize) -> dict[str, StateSpec]:
        return slot_specs(size, self.kv_heads, self.head_dim, self.head_dim)

    def tp_heads(self) -> int:
        return self.heads

    def kernel_needs(self) -> KernelNeeds:
        return KernelNeeds(
            self.head_dim, position_bias=self.alibi is not None, soft_cap=bool(self.score_cap), sinks=self.sinks
        )

    def cost(self, hidden: int) -> LayerCost:
        width = self.heads * self.head_dim
        weights = count_weights(self.linears(hidden))
        key_width = self.kv_heads * self.head_dim
        kept = 3 * width + 2 * key_width  # These are q, k and v, and the result as the kernel and as `o` have it.
        if self.qk_norm or self.norms_all_heads:
            kept += width + 3 * key_width
        if self.output_gate or self.sinks:
            kept += 3 * width if self.output_gate else width
        return LayerCost(weights, pair_flops=4 * width, inner_width=width, kept_values=kept, score_heads=self.heads)

    def precompute(self, context: Context) -> dict[Rope, RopeTable]:
        from tpu_engine.models.positions import rope_table

        positions = context.tokens.positions[..., None] if context.rope_positions is None else context.rope_positions
        return {rope: rope_table(rope, positions) for rope in (self.rope, self.window_rope) if rope}

    def apply(self, module: LayerModule, inputs: LayerInput) -> LayerOutput:
        import jax

        from tpu_engine.models.kernels import kv_cache

        options = self._options(module, inputs)
        tokens = inputs.context.tokens
        if inputs.context.window_segments is not None:
            tokens = tokens._replace(
                segments=_full_or_windowed(options, tokens.segments, inputs.context.window_segments)
            )

        q, k, v = self._project_qkv(module, inputs)  # [batch, length, heads or kv heads, head_dim]
        if self.output_gate:
            gate = q[:, :, 1::2]
            q = q[:, :, ::2]
        q = self._finish_queries(module, q, inputs, options)
        k = self._rotate(self._normed(module, "k_norm", k), inputs, options).astype(inputs.x.dtype)

        cache = inputs.cache
        mesh = module.setup.mesh
        source = inputs.context.source
        is_source_new = source is not None and source.hidden is not None  # The whole target is then in these rows.
        if cache is not None:
            cache = cache | {self.name: kv_cache.write(cache[self.name], inputs.kind_index, tokens, k, v, mesh)}
        if cache is not None and not is_source_new:
            out = kv_cache.attend_to_cache(q, cache[self.name], inputs.kind_index, tokens, options, mesh)
        else:
            out = self._attend(module, q, k, v, tokens, options)
        if self.output_gate:
            out *= jax.nn.sigmoid(gate)
        shared_kv = KeysAndValues(k, v) if self.shared_kv_shape() else None
        return LayerOutput(self._project_out(module, inputs, merge_heads(out)), cache, shared_kv=shared_kv)

    def _project_out(self, module: LayerModule, inputs: LayerInput, out: Array) -> Array:
        return module.linear["o"](out, inputs.seeds)

    def _normed(self, module: LayerModule, norm: str, x: Array) -> Array:
        if self.norms_all_heads:
            return module.norm[norm](merge_heads(x)).reshape(x.shape)
        return module.norm[norm](x) if self.qk_norm else x

    def _finish_queries(self, module: LayerModule, q: Array, inputs: LayerInput, options: AttentionOptions) -> Array:
        """Normalise, rotate and scale the queries."""
        import jax.numpy as jnp

        q = self._rotate(self._normed(module, "q_norm", q), inputs, options)
        if self.query_growth:
            periods = inputs.context.tokens.positions // self.query_growth.period
            q *= 1 + self.query_growth.rate * jnp.log1p(periods)[..., None, None]
        scale = self.query_scale or self.head_dim**-0.5
        q = q * (scale / (inputs.depth + 1) if self.scale_by_depth else scale)
        return q.astype(inputs.x.dtype)

    def _options(self, module: LayerModule, inputs: LayerInput) -> AttentionOptions:
        """Return the stack's attention options, with this layer's added."""
        import jax.numpy as jnp

        from tpu_engine.models.positions import alibi_bias

        options = inputs.context.attention._replace(
            window=self.window, soft_cap=self.score_cap, dropout=module.rates.attention, seeds=inputs.seeds
        )
        if inputs.context.ahead_needs_window and not self.window:
            options = options._replace(ahead=None, most_ahead=0)
        if self.full_layers:
            options = options._replace(ignores_window=jnp.isin(inputs.depth, jnp.array(self.full_layers)))
        if self.sinks:
            options = options._replace(sinks=module.parameter("attn.sinks").astype(jnp.float32))
        if self.alibi:
            options = options._replace(bias=partial(alibi_bias, self.alibi, self.head_dim))
        return options

    def _project_heads(self, module: LayerModule, linear: str, x: Array, seeds: Array | None) -> Array:
        return self._split_heads(module, module.linear[linear](x, seeds))

    def _split_heads(self, module: LayerModule, x: Array) -> Array:
        return module.constrain(x.reshape(*x.shape[:2], -1, self.head_dim), "batch", "length", "heads")

    def _project_qkv(self, module: LayerModule, inputs: LayerInput) -> list[Array]:
        import jax.numpy as jnp

        if self.fused == "no":
            return [self._project_heads(module, name, inputs.x, inputs.seeds) for name in ("q", "k", "v")]
        qkv = self._project_heads(module, "qkv", inputs.x, inputs.seeds)
        if self.qkv_clip:
            qkv = qkv.clip(-self.qkv_clip, self.qkv_clip)
        groups = self.kv_heads if self.fused == "grouped" else 1
        grouped = qkv.reshape(*qkv.shape[:2], groups, -1, self.head_dim)
        first_key = self.heads // groups
        first_value = (self.heads + self.kv_heads) // groups
        return [self._split_heads(module, part) for part in jnp.split(grouped, [first_key, first_value], axis=3)]

    def _rotate(self, x: Array, inputs: LayerInput, options: AttentionOptions) -> Array:
        import jax
        import jax.numpy as jnp

        from tpu_engine.models.positions import rotate

        if self.rope is None:
            return x
        tables: dict[Rope, RopeTable] = inputs.precomputed
        table = tables[self.rope]
        if self.window_rope:
            table = jax.tree.map(partial(_full_or_windowed, options), table, tables[self.window_rope])
        rotated = rotate(x, table, self.rope)
        if self.unrotated_layers:
            return jnp.where(jnp.isin(inputs.depth, jnp.array(self.unrotated_layers)), x, rotated)
        return rotated

    def _attend(
        self, module: LayerModule, q: Array, k: Array, v: Array, tokens: Tokens, options: AttentionOptions
    ) -> Array:
        from tpu_engine.models.kernels.attention import attend

        return attend(q, k, v, tokens, module.setup, options)


def slot_specs(size: CacheSize, heads: int, key_dim: int, value_dim: int) -> dict[str, StateSpec]:
    """Describe a layer's keys and values in the cache.

    A token's slot is its position, so rows may be at different lengths. In int8, each vector has a scale.
    """
    slots = (size.rows, heads, size.slots)
    axes = ("rows", "heads", None, None)
    dtype = "int8" if size.int8 else size.dtype
    specs = {"k": StateSpec((*slots, key_dim), axes, dtype), "v": StateSpec((*slots, value_dim), axes, dtype)}
    if size.int8:
        scales = StateSpec((*slots, 1), axes, "float32")
        specs |= {"k_scales": scales, "v_scales": scales}
    return specs


def merge_heads(x: Array) -> Array:
    return x.reshape(*x.shape[:2], -1)


def _full_or_windowed(options: AttentionOptions, full: Array, windowed: Array) -> Array:
    """Pick `full` or `windowed` by whether this layer uses the window, which is known only as the scan runs."""
    import jax.numpy as jnp

    return windowed if options.ignores_window is None else jnp.where(options.ignores_window, full, windowed)
