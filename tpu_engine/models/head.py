"""The model's head: hidden states to logits, or to a reward model's score."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from tpu_engine.hardware.sharding import constrain
from tpu_engine.models import cpu
from tpu_engine.models.modules import optional, soft_cap
from tpu_engine.models.setup import Setup, Weights


class Head(nnx.Module):
    """Hidden states to float32 logits. It is for a few positions at a time: the scorer works in tiles."""

    def __init__(self, setup: Setup, weights: Weights) -> None:
        arch = setup.arch
        self.setup = setup
        self.weight = nnx.Param(weights[f"{arch.head}.weight"])
        self.bias = None if arch.scores else optional(weights, "head.bias")
        self.cap = None if arch.scores else arch.logit_cap

    def __call__(self, hidden: Array) -> Array:
        weight = constrain(self.weight[...].astype(self.setup.dtype), self.setup.mesh, "vocab", None)
        if cpu.has_few_rows(hidden, self.setup.mesh):
            product = cpu.project_few_rows(hidden, weight, jnp.float32)
        else:
            product = head_product(hidden, weight)
        return to_logits(product, None if self.bias is None else self.bias[...], self.cap)


def head_product(hidden: Array, weight: Array) -> Array:
    """[..., hidden] times the head's weight, or a tile of it, [vocab, hidden]."""
    return jnp.einsum("...d,vd->...v", hidden, weight, preferred_element_type=jnp.float32)


def to_logits(product: Array, bias: Array | None, cap: float | None) -> Array:
    """All that the head does after its product. The scorer differentiates this by itself, a tile at a time."""
    return soft_cap(product if bias is None else product + bias, cap)
