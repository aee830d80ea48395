"""A decoder attends to its encoder's output through cross-attention."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpu_engine.models.layers.attention import Attention, merge_heads
from tpu_engine.models.layers.kind import LayerCost, LayerInput, LayerOutput, count_weights
from tpu_engine.models.spec.shapes import CacheSize, Spec, StateSpec

if TYPE_CHECKING:
    from tpu_engine.models.modules import LayerModule


@dataclass(frozen=True, kw_only=True)
class CrossAttention(Attention):
    """T5's cross-attention is unscaled and has no positions.

    It follows an `Attention` of the same prefix and sizes in each layer.
    """

    role = "cross"

    def linears(self, hidden: int) -> dict[str, Spec]:
        return {f"cross_{name}": spec for name, spec in super().linears(hidden).items()}

    def state_specs(self, size: CacheSize) -> dict[str, StateSpec]:
        """Keep no state. The source lies in self-attention's cache entry, which has no other use for those slots."""
        return {}

    def cost(self, hidden: int) -> LayerCost:
        """Leave out the FLOPs of attention, which depend on how an example divides into source and target."""
        kept = 5 * self.heads * self.head_dim
        return LayerCost(count_weights(self.linears(hidden)), kept_values=kept)

    def apply(self, module: LayerModule, inputs: LayerInput) -> LayerOutput:
        from tpu_engine.models.dropout import fold
        from tpu_engine.models.inputs import AttentionOptions
        from tpu_engine.models.kernels import kv_cache

        source = inputs.context.source
        assert source
        tokens = inputs.context.tokens
        cache = inputs.cache
        mesh = module.setup.mesh
        entry = self.prefix + Attention.role
        options = AttentionOptions(
            causal=False, keys=source.tokens, dropout=module.rates.attention, seeds=inputs.seeds, key_seeds=source.seeds
        )
        q = self._project_heads(module, "cross_q", inputs.x, inputs.seeds)
        if source.hidden is None:
            assert cache is not None
            out = kv_cache.attend_to_cache(q, cache[entry], inputs.kind_index, tokens, options, mesh)
        else:
            seeds = None if source.seeds is None else fold(source.seeds, inputs.depth)
            k = self._project_heads(module, "cross_k", source.hidden, seeds)
            v = self._project_heads(module, "cross_v", source.hidden, seeds)
            if cache is not None:
                cache = cache | {entry: kv_cache.write(cache[entry], inputs.kind_index, source.tokens, k, v, mesh)}
            out = self._attend(module, q, k, v, tokens, options)
        return LayerOutput(module.linear["cross_o"](merge_heads(out), inputs.seeds), cache)
