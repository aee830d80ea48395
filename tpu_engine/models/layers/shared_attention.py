"""Gemma 4 has attention layers that normalise their values, and later ones that reuse their keys and values."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

from tpu_engine.models.layers.attention import Attention, merge_heads
from tpu_engine.models.layers.kind import LayerInput, LayerOutput
from tpu_engine.models.spec.shapes import CacheSize, Spec, StateSpec

if TYPE_CHECKING:
    from jax import Array

    from tpu_engine.models.modules import LayerModule


@dataclass(frozen=True, kw_only=True)
class NormedValueAttention(Attention):
    """This attention applies RMSNorm, without a weight, to its values."""

    norm_eps: float
    values_are_keys: bool  # If true, the values are the keys' projection, before its norm and rotation.
    shares_kv: bool

    def linears(self, hidden: int) -> dict[str, Spec]:
        specs = super().linears(hidden)
        if self.values_are_keys:
            del specs["v"]
        return specs

    def shared_kv_shape(self) -> tuple[int, int] | None:
        return (self.kv_heads, self.head_dim) if self.shares_kv else None

    def _project_qkv(self, module: LayerModule, inputs: LayerInput) -> list[Array]:
        from tpu_engine.models.modules import unit_rms

        q = self._project_heads(module, "q", inputs.x, inputs.seeds)
        k = self._project_heads(module, "k", inputs.x, inputs.seeds)
        v = k if self.values_are_keys else self._project_heads(module, "v", inputs.x, inputs.seeds)
        return [q, k, unit_rms(v, self.norm_eps).astype(v.dtype)]


@dataclass(frozen=True, kw_only=True)
class SharedKvAttention(Attention):
    """This attention projects only queries. The keys and values are those of the last layer of another kind."""

    kv_source: str  # This is the other kind's name.
    kv_source_index: int  # This is the source layer's index in that kind's cache entry.

    @classmethod
    def of(cls, kv_source: Attention, kv_source_index: int, prefix: str) -> SharedKvAttention:
        settings = {field.name: getattr(kv_source, field.name) for field in fields(Attention)}
        settings["prefix"] = prefix
        return cls(**settings, kv_source=kv_source.name, kv_source_index=kv_source_index)

    def linears(self, hidden: int) -> dict[str, Spec]:
        return {name: spec for name, spec in super().linears(hidden).items() if name in ("q", "o")}

    def norms(self, hidden: int) -> dict[str, int]:
        return {"q_norm": self.head_dim}

    def state_specs(self, size: CacheSize) -> dict[str, StateSpec]:
        return {}

    def apply(self, module: LayerModule, inputs: LayerInput) -> LayerOutput:
        import jax.numpy as jnp

        from tpu_engine.models.kernels import kv_cache

        options = self._options(module, inputs)
        tokens = inputs.context.tokens
        q = self._finish_queries(module, self._project_heads(module, "q", inputs.x, inputs.seeds), inputs, options)
        if inputs.cache is not None:
            entry = inputs.cache[self.kv_source]
            layer = jnp.int32(self.kv_source_index)
            out = kv_cache.attend_to_cache(q, entry, layer, tokens, options, module.setup.mesh)
        else:
            k, v = inputs.shared_kv[self.kv_source]
            out = self._attend(module, q, k, v, tokens, options)
        return LayerOutput(module.linear["o"](merge_heads(out), inputs.seeds), inputs.cache)
