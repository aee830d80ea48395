"""The gated delta net is a mixer whose state is one matrix for each head, whatever the length."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpu_engine.models.layers.kind import LayerCost, LayerInput, LayerKind, LayerOutput, count_weights
from tpu_engine.models.spec.shapes import CacheSize, Spec, StateSpec, recurrent_specs

if TYPE_CHECKING:
    from jax import Array

    from tpu_engine.models.kernels.delta_rule import DeltaInputs
    from tpu_engine.models.modules import LayerModule

L2_EPS = 1e-6
MAX_INITIAL_DECAY = 16


@dataclass(frozen=True, kw_only=True)
class DeltaNet(LayerKind):
    """This kind applies a short convolution over q, k and v, the delta rule, and a gated norm of each head's output."""

    role = "delta"

    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    taps: int
    activation: str
    norm_eps: float
    gate_activation: str = "silu"

    @property
    def channels(self) -> int:
        """Count the channels of q, k and v together."""
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    def linears(self, hidden: int) -> dict[str, Spec]:
        values = self.heads * self.value_dim
        widths = {"delta_qkv": self.channels, "delta_gate": values, "delta_rate": self.heads, "delta_decay": self.heads}
        specs = {name: Spec((width, hidden), ("heads", "embed")) for name, width in widths.items()}
        return specs | {"delta_out": Spec((hidden, values), ("embed", "heads"))}

    def parameters(self, hidden: int) -> dict[str, Spec]:
        return {
            "delta_conv.weight": Spec((self.channels, 1, self.taps), ("heads", None, None)),
            "delta.A_log": Spec((self.heads,), (None,)),
            "delta.dt_bias": Spec((self.heads,), (None,)),
            # This norm scales by w, where the model's others use 1 + w.
            "delta_scale.weight": Spec((self.value_dim,), (None,)),
        }

    def initial_values(self) -> dict[str, float | tuple[float, ...]]:
        rates = tuple(math.log(MAX_INITIAL_DECAY * (head + 0.5) / self.heads) for head in range(self.heads))
        return {"delta.A_log": rates, "delta.dt_bias": 1.0, "delta_scale.weight": 1.0}

    def state_specs(self, size: CacheSize) -> dict[str, StateSpec]:
        return recurrent_specs(size, (self.heads, self.key_dim, self.value_dim), self.taps, self.channels)

    def tp_heads(self) -> int:
        return self.heads

    def cost(self, hidden: int) -> LayerCost:
        state = self.heads * self.key_dim * self.value_dim
        width = self.channels + self.heads * self.value_dim
        return LayerCost(
            count_weights(self.linears(hidden)),
            token_flops=6 * state + 2 * self.taps * self.channels,  # The state is read twice and written once.
            inner_width=width,
            kept_values=15 * width,  # The convolution, the rule and the gated norm all work in float32.
        )

    def apply(self, module: LayerModule, inputs: LayerInput) -> LayerOutput:
        from tpu_engine.models.kernels import delta_rule, short_convolution

        tokens = inputs.context.tokens
        cache = inputs.cache
        projected = module.linear["delta_qkv"](inputs.x, inputs.seeds)  # [batch, length, channels]
        projected = module.constrain(projected, "batch", "length", "heads")
        kernel = module.parameter("delta_conv.weight")[:, 0].astype(projected.dtype)
        if cache is None:
            convolved = short_convolution.convolve(projected, kernel, tokens)
            out, _ = delta_rule.in_chunks(self._rule_inputs(module, inputs, convolved), tokens)
        else:
            before = self.state_in(cache, inputs.kind_index)
            convolved, recent = short_convolution.resume(projected, kernel, before["recent"], tokens)
            rule = delta_rule.step if projected.shape[1] == 1 else delta_rule.in_chunks
            out, state = rule(self._rule_inputs(module, inputs, convolved), tokens, before["state"])
            cache = self.with_state(cache, inputs.kind_index, {"state": state, "recent": recent})
        return LayerOutput(self._project_out(module, inputs, out), cache)

    def _rule_inputs(self, module: LayerModule, inputs: LayerInput, convolved: Array) -> DeltaInputs:
        import jax
        import jax.numpy as jnp

        from tpu_engine.models.kernels.delta_rule import DeltaInputs
        from tpu_engine.models.modules import ACTIVATIONS

        dtype = inputs.x.dtype
        batch, length, _ = convolved.shape

        def unit_heads(x: Array, scale: float) -> Array:
            x = x.reshape(batch, length, self.key_heads, self.key_dim)
            x *= scale * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + L2_EPS)
            return jnp.repeat(x.astype(dtype), self.heads // self.key_heads, axis=2)

        keys = self.key_heads * self.key_dim
        q, k, v = jnp.split(ACTIVATIONS[self.activation](convolved), [keys, 2 * keys], axis=-1)
        rate = module.linear["delta_rate"](inputs.x, inputs.seeds).astype(jnp.float32)
        decay = module.linear["delta_decay"](inputs.x, inputs.seeds).astype(jnp.float32)
        decay_rates = jnp.exp(module.parameter("delta.A_log").astype(jnp.float32))
        found = DeltaInputs(
            q=unit_heads(q, self.key_dim**-0.5),
            k=unit_heads(k, 1.0),
            v=v.reshape(batch, length, self.heads, self.value_dim).astype(dtype),
            rate=jax.nn.sigmoid(rate),
            log_decay=-decay_rates * jax.nn.softplus(decay + module.parameter("delta.dt_bias")),
        )
        # The rule needs whole rows, so there `sp` splits the heads.
        return jax.tree.map(lambda x: module.constrain(x, "rows", None, "kernel_heads"), found)

    def _project_out(self, module: LayerModule, inputs: LayerInput, out: Array) -> Array:
        from tpu_engine.models.modules import ACTIVATIONS, unit_rms

        out = module.constrain(out, "batch", "length", "heads")
        gate = module.linear["delta_gate"](inputs.x, inputs.seeds)
        normed = (unit_rms(out, self.norm_eps) * module.parameter("delta_scale.weight")).reshape(gate.shape)
        gated = normed * ACTIVATIONS[self.gate_activation](gate.astype(normed.dtype))
        return module.linear["delta_out"](gated.astype(gate.dtype), inputs.seeds)
