"""Mamba-2 is a mixer whose state is one matrix for each head, whatever the length."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpu_engine.models.layers.kind import LayerCost, LayerInput, LayerKind, LayerOutput, count_weights
from tpu_engine.models.spec.shapes import CacheSize, Spec, StateSpec, recurrent_specs

if TYPE_CHECKING:
    from jax import Array

    from tpu_engine.models.kernels.state_space import StateSpaceInputs
    from tpu_engine.models.modules import LayerModule


@dataclass(frozen=True, kw_only=True)
class Mamba(LayerKind):
    """This kind applies a short convolution, the state space, a gate, and a norm over each group of heads."""

    role = "mamba"
    unadapted = ("mamba_out",)  # The fused CUDA kernel reads that weight itself, and would miss a pair.

    heads: int
    head_dim: int
    groups: int
    state_dim: int
    taps: int
    has_convolution_bias: bool
    activation: str
    first_steps: tuple[float, float]  # In a model from scratch, the heads' time steps start between these.

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        """Count the channels of the convolution, which makes the values, the keys and the queries."""
        return self.width + 2 * self.groups * self.state_dim

    def linears(self, hidden: int) -> dict[str, Spec]:
        """Describe the projections. The first makes the gate, the convolution's input and the time steps, in turn."""
        return {
            "mamba_in": Spec((self.width + self.channels + self.heads, hidden), ("heads", "embed")),
            "mamba_out": Spec((hidden, self.width), ("embed", "heads")),
        }

    def norms(self, hidden: int) -> dict[str, int]:
        return {"mamba_gated_norm": self.width}

    def parameters(self, hidden: int) -> dict[str, Spec]:
        specs = {"mamba_conv.weight": Spec((self.channels, 1, self.taps), ("heads", None, None))}
        if self.has_convolution_bias:
            specs["mamba_conv.bias"] = Spec((self.channels,), (None,))
        return specs | dict.fromkeys(("mamba.A_log", "mamba.dt_bias", "mamba.D"), Spec((self.heads,), (None,)))

    def initial_values(self) -> dict[str, float | tuple[float, ...]]:
        shortest, longest = self.first_steps
        steps = [shortest * (longest / shortest) ** ((head + 0.5) / self.heads) for head in range(self.heads)]
        return {
            "mamba.A_log": tuple(math.log(head + 1) for head in range(self.heads)),
            "mamba.dt_bias": tuple(math.log(math.expm1(step)) for step in steps),  # This undoes softplus.
            "mamba.D": 1.0,
        }

    def state_specs(self, size: CacheSize) -> dict[str, StateSpec]:
        return recurrent_specs(size, (self.heads, self.head_dim, self.state_dim), self.taps, self.channels)

    def tp_heads(self) -> int:
        return self.heads

    def cost(self, hidden: int) -> LayerCost:
        width = self.width + self.channels
        return LayerCost(
            count_weights(self.linears(hidden)),
            token_flops=4 * self.width * self.state_dim + 2 * self.taps * self.channels,  # One write and one read.
            inner_width=width,
            kept_values=10 * width,  # The convolution, the chunks' states and the gated norm are in float32.
        )

    def apply(self, module: LayerModule, inputs: LayerInput) -> LayerOutput:
        import jax.numpy as jnp

        from tpu_engine.models.kernels import short_convolution, state_space

        tokens = inputs.context.tokens
        cache = inputs.cache
        projected = module.linear["mamba_in"](inputs.x, inputs.seeds)
        parts = jnp.split(projected, [self.width, self.width + self.channels], axis=-1)
        gate, unmixed, steps = (module.constrain(x, "batch", "length", "heads") for x in parts)
        kernel = module.parameter("mamba_conv.weight")[:, 0].astype(unmixed.dtype)
        if cache is None:
            convolved = short_convolution.convolve(unmixed, kernel, tokens)
            written, skipped = self._state_space_inputs(module, convolved, steps)
            out, _ = state_space.in_chunks(written, tokens)
        else:
            before = self.state_in(cache, inputs.kind_index)
            convolved, recent = short_convolution.resume(unmixed, kernel, before["recent"], tokens)
            written, skipped = self._state_space_inputs(module, convolved, steps)
            run = state_space.step if unmixed.shape[1] == 1 else state_space.in_chunks
            out, state = run(written, tokens, before["state"])
            cache = self.with_state(cache, inputs.kind_index, {"state": state, "recent": recent})
        out = module.constrain(out, "batch", "length", "heads") + skipped
        return LayerOutput(self._project_out(module, out, gate, inputs.seeds), cache)

    def _state_space_inputs(
        self, module: LayerModule, convolved: Array, steps: Array
    ) -> tuple[StateSpaceInputs, Array]:
        """Return the state space's inputs, and the part of the values that goes round it."""
        import jax
        import jax.numpy as jnp

        from tpu_engine.models.kernels.state_space import StateSpaceInputs
        from tpu_engine.models.modules import ACTIVATIONS

        dtype = steps.dtype
        batch, length, _ = convolved.shape
        if self.has_convolution_bias:
            convolved += module.parameter("mamba_conv.bias")
        activated = ACTIVATIONS[self.activation](convolved)
        values, keys, queries = jnp.split(activated, [self.width, self.width + self.groups * self.state_dim], axis=-1)
        values = values.reshape(batch, length, self.heads, self.head_dim)
        steps = jax.nn.softplus(steps.astype(jnp.float32) + module.parameter("mamba.dt_bias"))
        found = StateSpaceInputs(
            q=queries.reshape(batch, length, self.groups, self.state_dim).astype(dtype),
            k=keys.reshape(batch, length, self.groups, self.state_dim).astype(dtype),
            v=(values * steps[..., None]).astype(dtype),
            log_decay=-jnp.exp(module.parameter("mamba.A_log").astype(jnp.float32)) * steps,
        )
        # The state space needs whole rows, so there `sp` splits the heads.
        found = jax.tree.map(lambda x: module.constrain(x, "rows", None, "kernel_heads"), found)
        return found, values * module.parameter("mamba.D")[:, None]

    def _project_out(self, module: LayerModule, out: Array, gate: Array, seeds: Array | None) -> Array:
        import jax

        gated = out.reshape(gate.shape) * jax.nn.silu(gate.astype(out.dtype))
        normed = module.norm["mamba_gated_norm"](gated.reshape(*gate.shape[:2], self.groups, -1))
        return module.linear["mamba_out"](normed.reshape(gate.shape).astype(gate.dtype), seeds)
