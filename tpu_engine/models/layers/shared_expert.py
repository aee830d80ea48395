"""Beside the routed experts, every token goes through one shared expert under a sigmoid gate."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpu_engine.models.layers.experts import Experts, with_gate_lora
from tpu_engine.models.layers.kind import LayerCost, LayerInput, LayerOutput
from tpu_engine.models.layers.mlp import Mlp
from tpu_engine.models.spec.expert_lora import SHARED_GATE, gate_specs
from tpu_engine.models.spec.shapes import Spec

if TYPE_CHECKING:
    from tpu_engine.models.modules import LayerModule


@dataclass(frozen=True, kw_only=True)
class ExpertsWithShared(Experts):
    shared_width: int

    @property
    def shared(self) -> Mlp:
        return Mlp(width=self.shared_width, activation=self.activation)

    def linears(self, hidden: int) -> dict[str, Spec]:
        return self.shared.linears(hidden)

    def parameters(self, hidden: int) -> dict[str, Spec]:
        return super().parameters(hidden) | {"shared_gate.weight": Spec((1, hidden), (None, "embed"))}

    def optional_factors(self, hidden: int, rank: int) -> dict[str, Spec]:
        return super().optional_factors(hidden, rank) | gate_specs(SHARED_GATE, hidden, 1, rank)

    def cost(self, hidden: int) -> LayerCost:
        return super().cost(hidden).plus(self.shared.cost(hidden))

    def apply(self, module: LayerModule, inputs: LayerInput) -> LayerOutput:
        import jax

        from tpu_engine.models.modules import project_weight

        routed = super().apply(module, inputs)
        weight = module.parameter("shared_gate.weight").astype(inputs.x.dtype)
        logits = project_weight(inputs.x, weight, (None, "embed"), module.setup.mesh, weight.dtype)
        gate = jax.nn.sigmoid(with_gate_lora(logits, module, SHARED_GATE, inputs.x, inputs.seeds))
        return routed._replace(y=routed.y + gate * self.shared.apply(module, inputs).y)
