"""A sparse mixture of experts: each token goes through its chosen experts only, and none is dropped."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpu_engine.models.layers.kind import LayerCost, LayerInput, LayerKind, LayerOutput
from tpu_engine.models.layers.mlp import Mlp
from tpu_engine.models.shapes import Spec

if TYPE_CHECKING:
    from jax import Array

    from tpu_engine.models.inputs import Tokens
    from tpu_engine.models.modules import LayerModule


@dataclass(frozen=True, kw_only=True)
class Experts(LayerKind):
    """Gated MLPs behind a top-k router."""

    role = "mlp"

    width: int  # Of each expert.
    number: int
    chosen: int
    renormalised: bool  # Whether the chosen experts' shares are scaled to add up to 1.
    balance: float  # The balancing loss's coefficient.
    activation: str = "silu"

    def parameters(self, hidden: int) -> dict[str, Spec]:
        specs = {"router.weight": Spec((self.number, hidden), (None, "embed"))}
        for name, spec in Mlp(width=self.width).linears(hidden).items():
            specs[f"experts.{name}.weight"] = spec.stacked(self.number)
        return specs

    def cost(self, hidden: int) -> LayerCost:
        """That of one MLP as wide as the chosen experts together."""
        chosen = Mlp(width=self.width * self.chosen).cost(hidden)
        others = Mlp(width=self.width * (self.number - self.chosen)).cost(hidden)
        return chosen._replace(idle_weights=others.weights)

    def apply(self, module: LayerModule, inputs: LayerInput) -> LayerOutput:
        import jax
        import jax.numpy as jnp

        x = inputs.x
        router = module.parameter("router.weight").astype(x.dtype)
        probabilities = jax.nn.softmax(jnp.einsum("btd,ed->bte", x, router, preferred_element_type=jnp.float32))
        shares, chosen = jax.lax.top_k(probabilities, self.chosen)  # [batch, length, chosen]
        if self.renormalised:
            shares /= shares.sum(-1, keepdims=True)
        is_chosen = jax.nn.one_hot(chosen, self.number).sum(-2)
        statistics = jnp.stack([is_chosen, probabilities], axis=2)
        return LayerOutput(self._mix_on_mesh(module, x, chosen, shares), inputs.cache, statistics)

    def _mix_on_mesh(self, module: LayerModule, x: Array, chosen: Array, shares: Array) -> Array:
        """Each device sorts its own tokens, and holds its slice of every expert's width."""
        import jax

        from tpu_engine.hardware.sharding import sharding

        mesh = module.setup.mesh
        gate, up, down = (  # [experts, in, out]
            module.parameter(f"experts.{name}.weight").astype(x.dtype).swapaxes(1, 2) for name in ("gate", "up", "down")
        )
        rows = sharding(mesh, x.shape, ("batch", "length")).spec
        inward = sharding(mesh, gate.shape, (None, None, "mlp")).spec
        outward = sharding(mesh, down.shape, (None, "mlp", None)).spec
        width_axes = outward[1]

        def on_device(*arrays: Array) -> Array:
            y = self._mix(*arrays)
            return jax.lax.psum(y, width_axes) if width_axes else y

        specs = (rows, rows, rows, inward, inward, outward)
        mix = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=rows, check_vma=False)
        return mix(x, chosen, shares, gate, up, down)

    def _mix(self, x: Array, chosen: Array, shares: Array, gate: Array, up: Array, down: Array) -> Array:
        import jax.numpy as jnp
        from jax.lax import ragged_dot

        from tpu_engine.models.modules import ACTIVATIONS

        by_expert = jnp.argsort(chosen.ravel())
        sizes = jnp.bincount(chosen.ravel(), length=self.number)
        rows = x.reshape(-1, x.shape[-1])[by_expert // self.chosen]  # [tokens x chosen, hidden]
        inner = ACTIVATIONS[self.activation](ragged_dot(rows, gate, sizes)) * ragged_dot(rows, up, sizes)
        outputs = ragged_dot(inner, down, sizes)
        by_token = outputs[jnp.argsort(by_expert)].reshape(*chosen.shape, -1)  # [batch, length, chosen, hidden]
        return (by_token * shares[..., None]).sum(-2).astype(x.dtype)

    def statistics_shape(self) -> tuple[int, ...] | None:
        """For each expert: whether it was chosen, and its probability."""
        return (2, self.number) if self.balance else None

    def penalty(self, statistics: Array, tokens: Tokens) -> Array:
        """The balancing loss of the sequence that each token is in.

        Taken over a batch, as transformers takes it, the loss would depend on which examples share a pass.
        """
        import jax

        totals = _sum_over_sequences(statistics, tokens)
        times_chosen = totals[:, :, 0]
        probabilities = totals[:, :, 1]
        length = jax.lax.stop_gradient(probabilities.sum(-1))  # A token's probabilities add up to 1.
        return self.balance * (self.number * (times_chosen * probabilities).sum(-1) / length**2)


def _sum_over_sequences(values: Array, tokens: Tokens) -> Array:
    """At each token, the sum over its sequence: its example or, with branches, its answer and the prompt."""
    import jax
    import jax.numpy as jnp

    from tpu_engine.models.modules import take

    branches = tokens.branches
    parts_an_example = branches.answers + 1 if branches else 1
    part_count = (values.shape[1] + 1) * parts_an_example
    prompt_part = tokens.segments * parts_an_example
    own_part = prompt_part + branches.numbers if branches else prompt_part
    sums = jax.vmap(lambda row, parts: jax.ops.segment_sum(row, parts, part_count))(values, own_part)
    totals = take(sums, own_part)
    if branches:
        is_answer = branches.numbers > 0
        totals += jnp.where(is_answer[..., None, None], take(sums, prompt_part), 0)
    return totals
