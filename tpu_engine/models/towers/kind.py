"""A vision tower is a kind, which a family chooses. It owns its processor, its encoder, its positions and its mask.

The orchestrator reads towers without JAX, so a tower's file imports it only inside the methods that compute.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from tpu_engine.data.images.columns import ImageShape
from tpu_engine.data.images.patches import CHANNELS
from tpu_engine.data.images.processor import ImageProcessor
from tpu_engine.models.spec.block import BlockSettings
from tpu_engine.models.spec.shapes import Spec
from tpu_engine.models.spec.stacks import Stack

if TYPE_CHECKING:
    from jax import Array

    from tpu_engine.models.modules import LayerModule

OUTER = "vision."
"""The tower's weights outside its layers have this prefix."""


class Patches(NamedTuple):
    """These are a row's patches, with those of one token together. All but the first array are [batch, patches]."""

    values: Array  # [batch, patches, channels x patch x patch]. They are normalised, and in float32.
    row: Array
    column: Array
    height: Array  # The patch's image is so many patches high.
    width: Array


@dataclass(frozen=True, kw_only=True)
class Tower(ABC):
    """A tower embeds patches, runs a stack within each image, and merges each token's patches into an embedding."""

    turns_columns_first: ClassVar[bool] = False
    """The first half of the stack's RoPE pairs turns with a patch's row or, if this is true, with its column."""

    processor: ImageProcessor
    stack: Stack
    has_biases: bool = False  # If true, the `linears` have them.
    window: int | None = None  # Layers with a window attend within squares whose side is so many tokens.
    # If the decoder's RoPE has three axes, each pair has 0 here to turn with time, 1 with height or 2 with width.
    rope_axes: tuple[int, ...] = ()
    two_way_tokens: int = 0  # If an image's tokens see each other in the decoder, it has at most so many.
    two_way_needs_window: bool = False  # If true, they do so only in the layers with a window.
    stand_in_id: int | None = None  # The decoder's other tables look this token up in the place of an image's.

    @property
    def levels(self) -> int:
        """Count the embeddings that a token gets. Those after the first are added after the decoder's first layers."""
        return 1

    def image_shape(self, tokens: int) -> ImageShape:
        return ImageShape(tokens, self.processor.merge**2, CHANNELS * self.processor.patch**2)

    @abstractmethod
    def parameters(self, hidden: int) -> dict[str, Spec]:
        """Describe the other weights outside the stack than linear layers and norms. `hidden` is the decoder's."""

    def linears(self, hidden: int) -> dict[str, Spec]:
        return {}

    def norms(self) -> dict[str, BlockSettings]:
        """Give the width and the type of each norm outside the stack."""
        return {}

    def initial_values(self) -> dict[str, float]:
        """Give the values of the weights outside the stack that do not start as usual in a model from scratch."""
        return {}

    def constants(self) -> tuple[str, ...]:
        """Name those of the `parameters` that never train."""
        return ()

    @abstractmethod
    def embed(self, module: LayerModule, patches: Patches) -> Array:
        """Return the stack's input, [batch, patches, width], in the compute type."""

    @abstractmethod
    def merge(self, module: LayerModule, outputs: list[Array]) -> list[Array]:
        """Make each level's embeddings, [batch, tokens, hidden].

        Each group of the stack has its output in `outputs`, as [batch, tokens, patches a token, width].
        """


def patch_kernel(width: int, *patch: int) -> Spec:
    """Describe the kernel of a convolution that embeds patches of this shape."""
    return Spec((width, *patch), ("embed", *[None] * len(patch)))


def vector(width: int) -> Spec:
    return Spec((width,), (None,))
