"""The decoder's switches, whose defaults are Llama's, and the weights that they imply."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from tpu_engine.models.rope import Rope

STACKED = "layers."
"""Weights with this prefix hold every layer's tensor along a first axis."""
ENCODER, TOWER = STACKED + "encoder.", STACKED + "vision."


class Dropout(NamedTuple):
    embedding: float = 0.0
    attention: float = 0.0  # Of the attention weights.
    residual: float = 0.0  # Of what attention and the MLP add.
    inner: float = 0.0  # Within the MLP.
    final: float = 0.0


class Alibi(NamedTuple):
    slopes: tuple[float, ...]
    # Falcon rounds slope x position to bfloat16, and then scales it like the scores. Its weights are used to that.
    rounded: bool = False


class Experts(NamedTuple):
    number: int
    chosen: int
    renormalised: bool
    balance: float  # The balancing loss's coefficient.


class Encoder(NamedTuple):
    """T5's. Its blocks are like the decoder's, and both add a learned bias for each bucket of distances."""

    layers: int
    start_id: int  # In an example, the tokens before this one are the source.
    buckets: int
    max_distance: int


class Vision(NamedTuple):
    tower: "Architecture"
    image_id: int  # Each of these tokens stands for `merge` x `merge` patches.
    patch: tuple[int, int, int, int]  # Channels, frames, height, width.
    merge: int
    window: int  # A window's side, in tokens.
    sections: tuple[int, ...]  # How many of the decoder's RoPE pairs turn with time, with height and with width.


@dataclass(frozen=True)
class Architecture:
    vocab: int
    hidden: int
    mlp: int  # With experts: the width of each.
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    norm_eps: float
    activation: str = "silu"
    biased: tuple[str, ...] = ()  # The linear layers that have a bias.
    tied: bool = False
    scores: bool = False  # A reward model: its head gives one number in place of logits.
    dropout: Dropout = Dropout()  # noqa: RUF009 (a tuple)

    # `sandwich` also norms what is added; `post` norms the sum; `shared` is `parallel` with one norm for both.
    block: Literal["serial", "sandwich", "post", "parallel", "shared"] = "serial"
    norm: Literal["rms", "rms_plus_one", "layer", "layer_unbiased", "layer_bare"] = "rms"
    final_norm: bool = True
    gated: bool = True
    experts: Experts | None = None

    # One matrix for q, k and v: each whole in turn, or each key head after its queries and before its value.
    fused: Literal["no", "whole", "grouped"] = "no"
    qk_norm: bool = False
    qkv_clip: float | None = None
    query_scale: float | None = None  # By default 1 / sqrt(head_dim).
    scale_by_depth: bool = False
    score_cap: float | None = None
    alibi: Alibi | None = None
    window: int | None = None
    full_layers: tuple[int, ...] = ()  # Those that do not use the window.
    window_rope: Rope | None = None  # For the others, if it differs.

    max_positions: int = 0  # Learned positions, past which the model cannot go.
    position_offset: int = 0
    embed_dim: int = 0  # If not `hidden`: embeddings are projected in and out.
    embed_scale: float = 1.0
    output_scale: float = 1.0
    logit_cap: float | None = None

    encoder: Encoder | None = None
    vision: Vision | None = None

    @property
    def head(self) -> str:
        return "score" if self.scores else "embed" if self.tied else "head"

    @property
    def active_mlp(self) -> int:
        return self.mlp * (self.experts.chosen if self.experts else 1)


class Spec(NamedTuple):
    """A weight's shape, and for each dimension its logical axis in `sharding.AXES`."""

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]

    def times(self, count: int) -> "Spec":
        return Spec((count, *self.shape), (None, *self.axes))


def stacks(arch: Architecture) -> dict[str, Architecture]:
    """Each run of like blocks, by the prefix of its weights."""
    found = {STACKED: arch}
    if arch.encoder:
        found[ENCODER] = replace(arch, layers=arch.encoder.layers, encoder=None)
    if arch.vision:
        found[TOWER] = arch.vision.tower
    return found


def is_vision(name: str) -> bool:
    return name.removeprefix(STACKED).startswith("vision.")


def linears(arch: Architecture) -> dict[str, Spec]:
    """The linear layers of a block, experts aside. Kernels are [out, in], as PyTorch stores them."""
    queries, keys = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
    sizes = {"q": queries, "k": keys, "v": keys} if arch.fused == "no" else {"qkv": queries + 2 * keys}
    attention = {name: Spec((size, arch.hidden), ("heads", "embed")) for name, size in sizes.items()}
    attention["o"] = Spec((arch.hidden, queries), ("embed", "heads"))
    cross = {f"cross_{name}": spec for name, spec in attention.items() if arch.encoder}
    return attention | cross | ({} if arch.experts else mlp_linears(arch))


def mlp_linears(arch: Architecture) -> dict[str, Spec]:
    inward = dict.fromkeys(["gate"] * arch.gated + ["up"], Spec((arch.mlp, arch.hidden), ("mlp", "embed")))
    return inward | {"down": Spec((arch.hidden, arch.mlp), ("embed", "mlp"))}


def norms(arch: Architecture) -> dict[str, int]:
    """The norms of a block, and the width of each."""
    names = ["attn_norm"] + ["mlp_norm"] * (arch.block != "shared") + ["cross_norm"] * bool(arch.encoder)
    names += ["attn_out_norm", "mlp_out_norm"] * (arch.block == "sandwich")
    return dict.fromkeys(names, arch.hidden) | dict.fromkeys(["q_norm", "k_norm"] * arch.qk_norm, arch.head_dim)


def weight_specs(arch: Architecture) -> dict[str, Spec]:
    """Every weight by name. The names are part of the stored formats."""
    width = arch.embed_dim or arch.hidden
    table = Spec((arch.vocab, width), ("vocab", "embed"))
    specs = {"embed.weight": table}
    if arch.max_positions:
        specs["positions.weight"] = Spec((arch.max_positions + arch.position_offset, arch.hidden), (None, "embed"))
    if arch.embed_dim:
        specs["project_in.weight"] = Spec((arch.hidden, width), ("embed", None))
        specs["project_out.weight"] = Spec((width, arch.hidden), (None, "embed"))
    for prefix, stack in stacks(arch).items():
        specs |= {prefix + name: spec.times(stack.layers) for name, spec in _block(stack).items()}
    if arch.final_norm:
        specs |= _norm(arch, "norm", arch.hidden)
    if arch.encoder:
        distances = Spec((arch.encoder.buckets, arch.heads), (None, None))
        specs |= {"distances.weight": distances, "encoder.distances.weight": distances}
        specs |= _norm(arch, "encoder.norm", arch.hidden)
    if vision := arch.vision:
        merged = vision.tower.hidden * vision.merge**2
        specs["vision.embed.weight"] = Spec((vision.tower.hidden, *vision.patch), ("embed", None, None, None, None))
        specs |= _norm(vision.tower, "vision.norm", vision.tower.hidden)
        specs |= _linear("vision.up", Spec((merged, merged), ("mlp", "embed")), True)
        specs |= _linear("vision.down", Spec((arch.hidden, merged), ("embed", "mlp")), True)
    head = Spec((1, width), (None, None)) if arch.scores else table
    return specs | {f"{arch.head}.weight": head} | _bias("head", head, "head" in arch.biased and not arch.scores)


def _block(arch: Architecture) -> dict[str, Spec]:
    specs: dict[str, Spec] = {}
    for name, size in norms(arch).items():
        specs |= _norm(arch, name, size)
    for name, spec in linears(arch).items():
        specs |= _linear(name, spec, name in arch.biased)
    if arch.experts:
        specs["router.weight"] = Spec((arch.experts.number, arch.hidden), (None, "embed"))
        specs |= {f"experts.{name}.weight": s.times(arch.experts.number) for name, s in mlp_linears(arch).items()}
    return specs


def _linear(name: str, spec: Spec, biased: bool) -> dict[str, Spec]:
    return {f"{name}.weight": spec} | _bias(name, spec, biased)


def _bias(name: str, spec: Spec, biased: bool) -> dict[str, Spec]:
    return {f"{name}.bias": Spec(spec.shape[:1], (None,))} if biased else {}


def _norm(arch: Architecture, name: str, size: int) -> dict[str, Spec]:
    return {} if arch.norm == "layer_bare" else _linear(name, Spec((size,), (None,)), arch.norm == "layer")
