"""A Gemma 4 layer ends by multiplying the residual stream by a constant."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpu_engine.models.layers.kind import LayerCost, LayerInput, LayerKind, LayerOutput
from tpu_engine.models.spec.shapes import Spec

if TYPE_CHECKING:
    from tpu_engine.models.modules import LayerModule

SCALAR = "scale.layer_scalar"


@dataclass(frozen=True, kw_only=True)
class LayerScale(LayerKind):
    """The layer's scale is in the checkpoint. It gets no gradient and, as a vector, no weight decay."""

    role = "scale"
    takes_normed_input = False
    is_branch = False

    def parameters(self, hidden: int) -> dict[str, Spec]:
        return {SCALAR: Spec((1,), (None,))}

    def initial_values(self) -> dict[str, float | tuple[float, ...]]:
        return {SCALAR: 1.0}

    def cost(self, hidden: int) -> LayerCost:
        return LayerCost(weights=0)

    def apply(self, module: LayerModule, inputs: LayerInput) -> LayerOutput:
        import jax

        scalar = jax.lax.stop_gradient(module.parameter(SCALAR))
        return LayerOutput((inputs.x * scalar).astype(inputs.x.dtype), inputs.cache)
