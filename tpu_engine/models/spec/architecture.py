"""An architecture lists a model's layers and the switches around them, whose defaults are Llama's."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tpu_engine.models.layers.kind import LayerKind
from tpu_engine.models.spec.block import BlockSettings

STACKED = "layers."
"""Weights with this prefix hold the tensors of all the layers of a kind along a first axis."""
ENCODER = STACKED + "encoder."
TOWER = STACKED + "vision."

Layer = tuple[LayerKind, ...]
"""A layer is its residual branches in order, which as a rule are a mixer and then a feed-forward part."""


class LayerGroup(NamedTuple):
    """A group's consecutive layers repeat a pattern. The repeats are scanned, and the pattern is unrolled."""

    pattern: tuple[Layer, ...]
    repeats: int


def uniform_layers(count: int, *layer: LayerKind) -> tuple[LayerGroup, ...]:
    """Return the groups of a model whose layers are all alike."""
    return (LayerGroup((layer,), count),)


def repeating_layers(layers: list[Layer]) -> tuple[LayerGroup, ...]:
    """Group the layers so that few are unrolled. Each group is the repetition that saves the most of those left."""
    if not layers:
        return ()

    def group_of(period: int) -> LayerGroup:
        repeats = 1
        while layers[repeats * period : (repeats + 1) * period] == layers[:period]:
            repeats += 1
        return LayerGroup(tuple(layers[:period]), repeats)

    groups = map(group_of, range(1, len(layers) + 1))
    best = max(groups, key=lambda group: len(group.pattern) * (group.repeats - 1))
    return (best, *repeating_layers(layers[len(best.pattern) * best.repeats :]))


@dataclass(frozen=True, kw_only=True)
class Stack(BlockSettings):
    """A stack is the layers on one residual stream. The decoder, T5's encoder and the vision tower are each one."""

    groups: tuple[LayerGroup, ...]

    @cached_property
    def layers(self) -> list[Layer]:
        return [layer for group in self.groups for _ in range(group.repeats) for layer in group.pattern]

    @cached_property
    def depths(self) -> dict[LayerKind, list[int]]:
        """Map each kind to the numbers of the layers that have it, in the order in which its weights are stacked."""
        found: dict[LayerKind, list[int]] = {}
        for depth, layer in enumerate(self.layers):
            for kind in layer:
                found.setdefault(kind, []).append(depth)
        return found

    @property
    def heads(self) -> int:
        """Return the number that the mesh's `tp` axis must divide. With one kind of attention, that is its heads."""
        return math.gcd(*(kind.tp_heads() or 0 for kind in self.depths))

    @property
    def has_penalty(self) -> bool:
        """Tell whether a layer adds a loss of its own in training, as experts do to balance their load."""
        return any(kind.statistics_shape() is not None for kind in self.depths)

    def norms(self, kind: LayerKind) -> dict[str, int]:
        """Give the width of each norm around and inside a kind's branch."""
        if not kind.is_branch:
            return kind.norms(self.hidden)
        widths = {}
        is_first = any(layer[0] == kind for layer in self.layers)
        if kind.takes_normed_input and self.block != "output" and (self.block != "shared" or is_first):
            widths[f"{kind.role}_norm"] = self.hidden
        if self.block in ("sandwich", "output"):
            widths[f"{kind.role}_out_norm"] = self.hidden
        return widths | kind.norms(self.hidden)


class EncoderSettings(NamedTuple):
    """These settings describe T5's encoder. Both it and the decoder add a learned bias for each bucket of distances."""

    stack: Stack
    start_id: int  # In an example, the tokens before this one are the source.
    buckets: int
    max_distance: int


class VisionSettings(NamedTuple):
    """These settings describe Qwen2.5-VL's vision tower, and how its images enter the decoder."""

    tower: Stack
    head_dim: int  # This is the size of the tower's heads.
    image_id: int  # Each of these tokens stands for `merge` x `merge` patches.
    patch: tuple[int, int, int, int]  # (channels, frames, height, width)
    merge: int
    window: int  # A window's side is this many tokens long.
    sections: tuple[int, ...]  # These count the decoder's RoPE pairs that turn with time, with height and with width.


class PerLayerEmbedding(NamedTuple):
    """In this second embedding table, a token has a short vector for each layer."""

    vocab: int
    width: int


@dataclass(frozen=True, kw_only=True)
class Architecture(Stack):
    """An architecture is the decoder's stack, with what comes before and after it."""

    vocab: int
    tied: bool = False
    scores: bool = False  # A reward model's head gives one number in place of logits.
    head_bias: bool = False
    final_norm: bool = True
    max_positions: int = 0  # A model with learned positions cannot go past this many.
    position_offset: int = 0
    rope_limit: int = 0  # Past this many positions its RoPE would change, which is not implemented.
    embed_dim: int = 0  # If this is set, embeddings have this width and are projected in and out.
    embed_scale: float = 1.0
    output_scale: float = 1.0
    logit_cap: float | None = None
    encoder: EncoderSettings | None = None
    vision: VisionSettings | None = None
    per_layer: PerLayerEmbedding | None = None

    @property
    def position_limit(self) -> int:
        """Return the most tokens that a sequence can have, or 0 if there is no limit."""
        return self.max_positions or self.rope_limit

    @property
    def head(self) -> str:
        """Name the module whose weight the head multiplies by."""
        if self.scores:
            return "score"
        return "embed" if self.tied else "head"

    @property
    def stacks(self) -> dict[str, Stack]:
        """Return each stack, by the prefix of its weights."""
        found: dict[str, Stack] = {STACKED: self}
        if self.encoder:
            found[ENCODER] = self.encoder.stack
        if self.vision:
            found[TOWER] = self.vision.tower
        return found
