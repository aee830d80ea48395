"""DeepSeek-V3's router scores each expert by a sigmoid, and balances their load by a bias in place of a loss."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpu_engine.errors import BadInput
from tpu_engine.models.layers.experts import Experts, Routing, with_gate_lora
from tpu_engine.models.layers.kind import LayerCost, LayerInput, LayerOutput
from tpu_engine.models.layers.mlp import Mlp
from tpu_engine.models.spec import expert_lora
from tpu_engine.models.spec.shapes import Spec

if TYPE_CHECKING:
    from jax import Array

    from tpu_engine.models.modules import LayerModule

BIAS = "router.e_score_correction_bias"


@dataclass(frozen=True, kw_only=True)
class SigmoidExperts(Experts):
    """Experts are ranked by their scores plus the bias, within the best groups, and weighted by the scores alone.

    Every token goes through the `shared` expert too.
    """

    groups: int
    chosen_groups: int
    scale: float  # This multiplies the chosen experts' shares.
    shared: Mlp

    def __post_init__(self) -> None:
        size, rest = divmod(self.number, self.groups)
        if rest or size < 2 or self.chosen_groups > self.groups or not 0 < self.chosen <= self.chosen_groups * size:
            raise BadInput(
                f"config.json: num_experts_per_tok = {self.chosen} of {self.number} experts cannot be chosen "
                f"from topk_group = {self.chosen_groups} of n_group = {self.groups} equal groups of two or more"
            )

    def linears(self, hidden: int) -> dict[str, Spec]:
        return self.shared.linears(hidden)

    def parameters(self, hidden: int) -> dict[str, Spec]:
        """Describe the experts and the router. With no `embed` axis the router stays in float32, as it was trained."""
        router = {"router.weight": Spec((self.number, hidden), (None, None)), BIAS: Spec((self.number,), (None,))}
        return super().parameters(hidden) | router

    def initial_values(self) -> dict[str, float | tuple[float, ...]]:
        return {BIAS: 0.0}

    def constants(self) -> tuple[str, ...]:
        return (BIAS,)

    def cost(self, hidden: int) -> LayerCost:
        return super().cost(hidden).plus(self.shared.cost(hidden))

    def apply(self, module: LayerModule, inputs: LayerInput) -> LayerOutput:
        routing = self._route_by_bias(self._router_logits(module, inputs.x, inputs.seeds), module.parameter(BIAS))
        return LayerOutput(self._routed(module, inputs, routing) + self.shared.apply(module, inputs).y, inputs.cache)

    def _routed(self, module: LayerModule, inputs: LayerInput, routing: Routing) -> Array:
        return self._mix_on_mesh(module, inputs.x, routing)

    def _router_logits(self, module: LayerModule, x: Array, seeds: Array | None) -> Array:
        import jax.numpy as jnp

        def logits_of(x: Array) -> Array:
            router = module.parameter("router.weight").astype(jnp.float32)
            logits = jnp.einsum("btd,ed->bte", x.astype(jnp.float32), router, precision="highest")
            return with_gate_lora(logits, module, expert_lora.ROUTER, x, seeds)

        return module.recomputed(logits_of)(x)

    def _route_by_bias(self, logits: Array, bias: Array) -> Routing:
        import jax
        import jax.numpy as jnp

        scores = jax.nn.sigmoid(logits)
        ranks = jax.lax.stop_gradient(scores + bias)
        if self.chosen_groups < self.groups:  # A group is as good as its two best experts.
            by_group = ranks.reshape(*ranks.shape[:-1], self.groups, -1)
            _, best = jax.lax.top_k(jax.lax.top_k(by_group, 2)[0].sum(-1), self.chosen_groups)
            is_open = jax.nn.one_hot(best, self.groups, dtype=bool).any(-2)
            ranks = jnp.where(is_open[..., None], by_group, -jnp.inf).reshape(ranks.shape)
        _, chosen = jax.lax.top_k(ranks, self.chosen)
        shares = jnp.take_along_axis(scores, chosen, axis=-1)
        if self.renormalised:
            shares /= shares.sum(-1, keepdims=True) + 1e-20
        return Routing(chosen, shares * self.scale)
