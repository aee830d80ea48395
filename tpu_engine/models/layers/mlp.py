"""The MLP is the dense feed-forward part of a layer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpu_engine.models.layers.kind import LayerCost, LayerInput, LayerKind, LayerOutput, count_weights
from tpu_engine.models.spec.shapes import Spec

if TYPE_CHECKING:
    from jax import Array

    from tpu_engine.models.modules import LayerModule, Linear


@dataclass(frozen=True, kw_only=True)
class Mlp(LayerKind):
    """The MLP computes `down(activation(gate(x)) * up(x))` or, ungated, `down(activation(up(x)))`."""

    role = "mlp"

    width: int
    activation: str = "silu"
    gated: bool = True
    fused: bool = False  # One matrix holds the gate's rows, and then the others.

    def linears(self, hidden: int) -> dict[str, Spec]:
        inward = Spec((self.width, hidden), ("mlp", "embed"))
        outward = Spec((hidden, self.width), ("embed", "mlp"))
        if self.fused:
            return {"gate_up": Spec((2 * self.width, hidden), inward.axes), "down": outward}
        if self.gated:
            return {"gate": inward, "up": inward, "down": outward}
        return {"up": inward, "down": outward}

    def cost(self, hidden: int) -> LayerCost:
        weights = count_weights(self.linears(hidden))
        return LayerCost(weights, inner_width=self.width, kept_values=(2 if self.gated else 1) * self.width)

    def apply(self, module: LayerModule, inputs: LayerInput) -> LayerOutput:
        from tpu_engine.models.modules import ACTIVATIONS

        activate = ACTIVATIONS[self.activation]

        def activate_and_project(down: Linear, up: Array, gate: Array | None) -> Array:
            inner = activate(up) if gate is None else activate(gate) * up  # [batch, length, width]
            inner = module.dropout(inner, module.rates.inner, inputs.seeds, "inner")
            return down(module.constrain(inner, "batch", "length", "mlp"), inputs.seeds)

        gate: Array | None
        if self.fused:
            both = module.linear["gate_up"](inputs.x, inputs.seeds)
            gate = both[..., : self.width]
            up = both[..., self.width :]
        else:
            up = module.linear["up"](inputs.x, inputs.seeds)
            gate = module.linear["gate"](inputs.x, inputs.seeds) if self.gated else None
        y = module.recomputed(activate_and_project)(module.linear["down"], up, gate)
        return LayerOutput(y, inputs.cache)
