"""In these kinds each linear layer clamps its input and its output to limits that the checkpoint holds."""

from dataclasses import dataclass

from tpu_engine.models.layers.kind import LayerKind
from tpu_engine.models.layers.mlp import Mlp
from tpu_engine.models.layers.shared_attention import NormedValueAttention
from tpu_engine.models.spec.shapes import LIMITS, Spec


class _WithLimits(LayerKind):
    def parameters(self, hidden: int) -> dict[str, Spec]:
        return dict.fromkeys(self.constants(), Spec((), ()))

    def initial_values(self) -> dict[str, float | tuple[float, ...]]:
        return {f"{name}_limits.{leaf}": limit for name in self.linears(1) for leaf, limit in LIMITS.items()}

    def constants(self) -> tuple[str, ...]:
        return tuple(self.initial_values())


@dataclass(frozen=True, kw_only=True)
class ClampedAttention(_WithLimits, NormedValueAttention):
    """This is the attention of Gemma 4's smaller towers."""


@dataclass(frozen=True, kw_only=True)
class ClampedMlp(_WithLimits, Mlp):
    """This is the MLP of Gemma 4's smaller towers."""
