"""A stack lists the layers on one residual stream, in groups that repeat."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from tpu_engine.models.layers.kind import LayerCost, LayerKind, count_weights
from tpu_engine.models.spec.block import BlockSettings
from tpu_engine.models.spec.shapes import Spec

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
            widths[f"{kind.role}_norm"] = self.residual_width
        if self.block in ("sandwich", "output"):
            widths[f"{kind.role}_out_norm"] = self.hidden
        return widths | kind.norms(self.hidden)

    def norm_settings(self, kind: LayerKind, name: str) -> BlockSettings:
        """Return the settings of one of those norms."""
        eps = None
        if name in kind.norms(self.hidden):
            eps = kind.inner_norm_eps
        elif name == f"{kind.role}_out_norm":
            eps = self.out_norm_eps
        return replace(self, norm_eps=eps or self.norm_eps)

    def linears(self, kind: LayerKind) -> dict[str, Spec]:
        """Describe the linear layers inside a kind's branch, and those that join it to the streams."""
        return kind.linears(self.hidden) | self._stream_gates(kind)

    def cost(self, kind: LayerKind) -> LayerCost:
        """Count what a token costs in a kind's branch, with its way from the streams and back."""
        own = kind.cost(self.hidden)
        if not self.streams:
            return own
        return own.plus(LayerCost(count_weights(self._stream_gates(kind)), kept_values=3 * self.residual_width))

    def _stream_gates(self, kind: LayerKind) -> dict[str, Spec]:
        if not self.streams:
            return {}
        return self.streams.reading(kind.role, self.hidden) | self.streams.writing(kind.role, self.hidden)
