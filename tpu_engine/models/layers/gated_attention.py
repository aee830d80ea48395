"""Muse Glimmer's attention has a gate on its output, and norms without weights on its queries and keys."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpu_engine.models.layers.attention import Attention
from tpu_engine.models.layers.kind import LayerCost, LayerInput
from tpu_engine.models.spec.shapes import Spec

if TYPE_CHECKING:
    from jax import Array

    from tpu_engine.models.modules import LayerModule


@dataclass(frozen=True, kw_only=True)
class GatedAttention(Attention):
    norm_eps: float

    def linears(self, hidden: int) -> dict[str, Spec]:
        specs = super().linears(hidden)
        return specs | {"attn_gate": specs["q"]}

    def cost(self, hidden: int) -> LayerCost:
        plain = super().cost(hidden)
        of_norms_and_gate = (4 * self.heads + 3 * self.kv_heads) * self.head_dim
        return plain._replace(kept_values=plain.kept_values + of_norms_and_gate)

    def _normed(self, module: LayerModule, norm: str, x: Array) -> Array:
        from tpu_engine.models.modules import unit_rms

        return module.recomputed(lambda x: unit_rms(x, self.norm_eps).astype(x.dtype))(x)

    def _project_out(self, module: LayerModule, inputs: LayerInput, out: Array) -> Array:
        import jax

        gate = jax.nn.sigmoid(module.linear["attn_gate"](inputs.x, inputs.seeds))
        return super()._project_out(module, inputs, out * gate)
