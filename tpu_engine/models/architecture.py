"""The decoder's switches, and the weights that they imply."""

from dataclasses import dataclass
from typing import NamedTuple

from tpu_engine.models.rope import Rope

STACKED = "layers."
"""Weights with this prefix hold every layer's tensor along a first axis."""


@dataclass(frozen=True)
class Architecture:
    vocab: int
    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    norm_eps: float
    activation: str = "silu"
    biased: tuple[str, ...] = ()  # The linear layers that have a bias.
    tied: bool = False
    scores: bool = False  # A reward model: its head gives one number in place of logits.

    @property
    def head(self) -> str:
        return "score" if self.scores else "embed" if self.tied else "head"


class Spec(NamedTuple):
    """A weight's shape, and for each dimension its logical axis in `sharding.AXES`."""

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]


def linears(arch: Architecture) -> dict[str, Spec]:
    """The linear layers of a block. Kernels are [out, in], as PyTorch stores them."""
    queries, keys = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
    return {
        "q": Spec((queries, arch.hidden), ("heads", "embed")),
        "k": Spec((keys, arch.hidden), ("heads", "embed")),
        "v": Spec((keys, arch.hidden), ("heads", "embed")),
        "o": Spec((arch.hidden, queries), ("embed", "heads")),
        "gate": Spec((arch.mlp, arch.hidden), ("mlp", "embed")),
        "up": Spec((arch.mlp, arch.hidden), ("mlp", "embed")),
        "down": Spec((arch.hidden, arch.mlp), ("embed", "mlp")),
    }


def weight_specs(arch: Architecture) -> dict[str, Spec]:
    """Every weight by name. The names are part of the stored formats."""
    norm, table = Spec((arch.hidden,), (None,)), Spec((arch.vocab, arch.hidden), ("vocab", "embed"))
    block = {"attn_norm.weight": norm, "mlp_norm.weight": norm}
    for name, spec in linears(arch).items():
        block[f"{name}.weight"] = spec
        if name in arch.biased:
            block[f"{name}.bias"] = Spec(spec.shape[:1], (None,))
    stacked = {STACKED + name: Spec((arch.layers, *s.shape), (None, *s.axes)) for name, s in block.items()}
    head = Spec((1, arch.hidden), (None, None)) if arch.scores else table
    return {"embed.weight": table, **stacked, "norm.weight": norm, f"{arch.head}.weight": head}
