"""Nemotron 3's experts have no gate, and may work on a latent that is narrower than the model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpu_engine.models.layers.experts import SORTED_COPIES, ExpertWeights, Routing, RowGroups, grouped_product
from tpu_engine.models.layers.kind import LayerCost, LayerInput, count_weights
from tpu_engine.models.layers.sigmoid_experts import SigmoidExperts
from tpu_engine.models.spec import expert_lora
from tpu_engine.models.spec.shapes import Spec

if TYPE_CHECKING:
    from jax import Array

    from tpu_engine.models.modules import LayerModule


@dataclass(frozen=True, kw_only=True)
class UngatedExperts(SigmoidExperts):
    latent: int | None = None  # If this is set, the routed experts take and give this many values.

    def linears(self, hidden: int) -> dict[str, Spec]:
        specs = super().linears(hidden)
        if self.latent:
            specs["latent_in"] = Spec((self.latent, hidden), ("mlp", "embed"))
            specs["latent_out"] = Spec((hidden, self.latent), ("embed", "mlp"))
        return specs

    def optional_factors(self, hidden: int, rank: int) -> dict[str, Spec]:
        of_experts = expert_lora.factor_specs(self.latent or hidden, self.width, self.number, rank, gated=False)
        return super().optional_factors(hidden, rank) | of_experts

    def _expert_specs(self, hidden: int) -> dict[str, Spec]:
        gated = super()._expert_specs(self.latent or hidden)
        return {
            "experts.ungated_up.weight": gated["experts.up.weight"],
            "experts.down.weight": gated["experts.down.weight"],
        }

    def cost(self, hidden: int) -> LayerCost:
        outer = self.latent or hidden
        of_expert = 2 * outer * self.width
        inner = self.chosen * self.width
        return LayerCost(
            count_weights(self.linears(hidden)) + self.chosen * of_expert,
            idle_weights=(self.number - self.chosen) * of_expert,
            inner_width=inner + self.shared.width,
            kept_values=inner + self.shared.width + outer + 4 * self.number,
            other_products=inner + outer,
            passing_values=SORTED_COPIES * self.chosen * outer,
        )

    def _routed(self, module: LayerModule, inputs: LayerInput, routing: Routing) -> Array:
        if not self.latent:
            return self._mix_on_mesh(module, inputs.x, routing)
        latent = module.linear["latent_in"](inputs.x, inputs.seeds)
        return module.linear["latent_out"](self._mix_on_mesh(module, latent, routing), inputs.seeds)

    def _activate(self, rows: Array, groups: RowGroups, weights: ExpertWeights) -> Array:
        from tpu_engine.models.modules import ACTIVATIONS
        from tpu_engine.models.remat import as_product

        up = grouped_product(rows, groups, weights["experts.ungated_up.weight"], transposed=True)
        return ACTIVATIONS[self.activation](as_product(up))
