"""This branch adds the token's own vector for this layer to the residual stream, through a gate."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpu_engine.models.layers.kind import LayerCost, LayerInput, LayerKind, LayerOutput, count_weights
from tpu_engine.models.spec.shapes import Spec

if TYPE_CHECKING:
    from tpu_engine.models.modules import LayerModule


@dataclass(frozen=True, kw_only=True)
class PerLayerInput(LayerKind):
    role = "per_layer"
    takes_normed_input = False

    width: int
    activation: str

    def linears(self, hidden: int) -> dict[str, Spec]:
        return {
            "per_layer_gate": Spec((self.width, hidden), (None, "embed")),
            "per_layer_out": Spec((hidden, self.width), ("embed", None)),
        }

    def cost(self, hidden: int) -> LayerCost:
        """Count the branch's weights, and this layer's share of the projection that makes the vectors."""
        weights = count_weights(self.linears(hidden)) + self.width * hidden
        return LayerCost(weights, inner_width=self.width, kept_values=6 * self.width)

    def apply(self, module: LayerModule, inputs: LayerInput) -> LayerOutput:
        from tpu_engine.models.modules import ACTIVATIONS

        vectors = inputs.context.per_layer_inputs
        assert vectors is not None
        gate = ACTIVATIONS[self.activation](module.linear["per_layer_gate"](inputs.x, inputs.seeds))
        y = module.linear["per_layer_out"](gate * vectors[:, :, inputs.depth], inputs.seeds)
        return LayerOutput(y, inputs.cache)
