"""Gemma 4's sparse layer has a dense MLP and experts side by side, each between norms of its own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpu_engine.models.layers.experts import Experts
from tpu_engine.models.layers.kind import LayerCost, LayerInput, LayerOutput
from tpu_engine.models.layers.mlp import Mlp
from tpu_engine.models.spec.shapes import Spec

if TYPE_CHECKING:
    from tpu_engine.models.modules import LayerModule


@dataclass(frozen=True, kw_only=True)
class ExpertsBesideMlp(Experts):
    takes_normed_input = False

    dense_width: int
    norm_eps: float

    @property
    def dense(self) -> Mlp:
        return Mlp(width=self.dense_width, activation=self.activation)

    def linears(self, hidden: int) -> dict[str, Spec]:
        return self.dense.linears(hidden)

    def norms(self, hidden: int) -> dict[str, int]:
        return dict.fromkeys(("dense_norm", "dense_out_norm", "routed_norm", "routed_out_norm"), hidden)

    def parameters(self, hidden: int) -> dict[str, Spec]:
        return super().parameters(hidden) | {
            "routing.scale": Spec((hidden,), (None,)),
            "routing.per_expert_scale": Spec((self.number,), (None,)),
        }

    def initial_values(self) -> dict[str, float | tuple[float, ...]]:
        return {"routing.scale": 1.0, "routing.per_expert_scale": 1.0}

    def cost(self, hidden: int) -> LayerCost:
        norms_inputs = LayerCost(weights=0, kept_values=6 * hidden)
        return super().cost(hidden).plus(self.dense.cost(hidden)).plus(norms_inputs)

    def apply(self, module: LayerModule, inputs: LayerInput) -> LayerOutput:
        from tpu_engine.models.modules import unit_rms

        x = inputs.x
        dense = self.dense.apply(module, inputs._replace(x=module.norm["dense_norm"](x))).y

        scaled = unit_rms(x, self.norm_eps) * module.parameter("routing.scale") * x.shape[-1] ** -0.5
        routing = self._route(self._router_logits(module, scaled.astype(x.dtype), inputs.seeds))
        shares = routing.shares * module.parameter("routing.per_expert_scale")[routing.chosen]
        routed = self._mix_on_mesh(module, module.norm["routed_norm"](x), routing._replace(shares=shares))

        y = module.norm["dense_out_norm"](dense) + module.norm["routed_out_norm"](routed)
        return LayerOutput(y, inputs.cache, routing.statistics)
