"""gpt-oss's experts have biases, a clamped activation, and kernels that are [in, out]."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpu_engine.models.layers.experts import Experts, ExpertWeights, RowGroups, grouped_product
from tpu_engine.models.layers.kind import LayerInput, LayerOutput
from tpu_engine.models.spec.shapes import Spec

if TYPE_CHECKING:
    from jax import Array

    from tpu_engine.models.modules import LayerModule


@dataclass(frozen=True, kw_only=True)
class ClampedExperts(Experts):
    alpha: float  # This is the slope of the gate's sigmoid.
    limit: float

    def parameters(self, hidden: int) -> dict[str, Spec]:
        return super().parameters(hidden) | {
            "router.bias": Spec((self.number,), (None,)),
            "experts.transposed_down.bias": Spec((self.number, hidden), (None, None)),
        }

    def _expert_specs(self, hidden: int) -> dict[str, Spec]:
        """Describe the experts' weights. In the first matrix, the gate's columns and the up projection's alternate."""
        inward = (self.number, hidden, 2 * self.width)
        return {
            "experts.transposed_gate_up.weight": Spec(inward, ("experts", "embed", "mlp")),
            "experts.transposed_gate_up.bias": Spec((self.number, 2 * self.width), (None, "mlp")),
            "experts.transposed_down.weight": Spec((self.number, self.width, hidden), ("experts", "mlp", "embed")),
        }

    def apply(self, module: LayerModule, inputs: LayerInput) -> LayerOutput:
        import jax

        x = inputs.x
        routing = self._route(self._router_logits(module, x, inputs.seeds) + module.parameter("router.bias"))
        by_expert = (jax.nn.one_hot(routing.chosen, self.number) * routing.shares[..., None]).sum(-2)

        def mixed_bias(shares: Array) -> Array:
            return shares.astype(x.dtype) @ module.parameter("experts.transposed_down.bias").astype(x.dtype)

        bias = module.recomputed(mixed_bias)(by_expert)
        return LayerOutput(self._mix_on_mesh(module, x, routing) + bias, inputs.cache, routing.statistics)

    def _activate(self, rows: Array, groups: RowGroups, weights: ExpertWeights) -> Array:
        import jax
        import jax.numpy as jnp

        from tpu_engine.models.remat import as_product

        bias = jnp.repeat(
            weights["experts.transposed_gate_up.bias"].values, groups.sizes, axis=0, total_repeat_length=len(rows)
        )
        both = as_product(grouped_product(rows, groups, weights["experts.transposed_gate_up.weight"]) + bias)
        gate = jnp.minimum(both[:, ::2], self.limit)
        up = both[:, 1::2].clip(-self.limit, self.limit)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (up + 1)

    def _project_down(self, inner: Array, groups: RowGroups, weights: ExpertWeights) -> Array:
        return grouped_product(inner, groups, weights["experts.transposed_down.weight"])
