"""A sparse mixture of experts: each token goes through its chosen experts only, and none is dropped."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from tpu_engine.models.architecture import STACKED
from tpu_engine.models.attention_kernels import Tokens
from tpu_engine.models.modules import ACTIVATIONS, Setup, Weights, take
from tpu_engine.sharding import sharding


class Mixture(nnx.Module):
    def __init__(self, setup: Setup, weights: Weights) -> None:
        self.setup = setup
        self.router = nnx.Param(weights[f"{STACKED}router.weight"])
        self.gate, self.up, self.down = (
            nnx.Param(weights[f"{STACKED}experts.{name}.weight"]) for name in ("gate", "up", "down")
        )

    def __call__(self, x: Array) -> tuple[Array, Array]:
        """The output, and [batch, length, 2, experts]: whether each expert was chosen, and its probability."""
        experts, mesh = self.setup.arch.experts, self.setup.mesh
        assert experts
        logits = jnp.einsum("btd,ed->bte", x, self.router[...].astype(x.dtype), preferred_element_type=jnp.float32)
        probabilities = jax.nn.softmax(logits)
        shares, chosen = jax.lax.top_k(probabilities, experts.chosen)
        if experts.renormalised:
            shares /= shares.sum(-1, keepdims=True)

        # Each device sorts its own tokens, and holds its slice of every expert's width.
        kernels = [weight[...].astype(x.dtype).swapaxes(1, 2) for weight in (self.gate, self.up, self.down)]
        rows = sharding(mesh, x.shape, ("batch", "length")).spec
        inward = sharding(mesh, kernels[0].shape, (None, None, "mlp")).spec
        outward = sharding(mesh, kernels[2].shape, (None, "mlp", None)).spec

        def on_device(*inputs: Array) -> Array:
            y = self._mix(*inputs)
            return jax.lax.psum(y, outward[1]) if outward[1] else y

        specs = (rows, rows, rows, inward, inward, outward)
        mix = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=rows, check_vma=False)
        usage = jnp.stack([jax.nn.one_hot(chosen, experts.number).sum(-2), probabilities], axis=2)
        return mix(x, chosen, shares, *kernels), usage

    def _mix(self, x: Array, chosen: Array, shares: Array, gate: Array, up: Array, down: Array) -> Array:
        order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=len(gate))
        rows = x.reshape(-1, x.shape[-1])[order // chosen.shape[-1]]
        inner = ACTIVATIONS[self.setup.arch.activation](jax.lax.ragged_dot(rows, gate, sizes))
        out = jax.lax.ragged_dot(inner * jax.lax.ragged_dot(rows, up, sizes), down, sizes)
        return (out[jnp.argsort(order)].reshape(*chosen.shape, -1) * shares[..., None]).sum(-2).astype(x.dtype)


def imbalance(usage: Array, tokens: Tokens) -> Array:
    """[batch, length]: the balancing loss of the sequence that each token is in, from the layers' mean usage.

    Taken over a batch, as transformers takes it, the loss would depend on which examples share a pass.
    """
    numbers, kinds = (tokens.branches.numbers, tokens.branches.answers + 1) if tokens.branches else (0, 1)
    prompts = tokens.segments * kinds
    sums = jax.vmap(lambda x, group: jax.ops.segment_sum(x, group, (len(x) + 1) * kinds))(usage, prompts + numbers)
    total = take(sums, prompts + numbers)
    if tokens.branches:
        total += take(sums, prompts) * (tokens.branches.numbers > 0)[..., None, None]
    count = jax.lax.stop_gradient(total[:, :, 1].sum(-1))  # A token's probabilities add up to 1.
    return usage.shape[-1] * (total[:, :, 0] * total[:, :, 1]).sum(-1) / count**2
