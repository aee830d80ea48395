"""An architecture lists a model's layers and the switches around them, whose defaults are Llama's."""

from dataclasses import dataclass
from typing import NamedTuple

from tpu_engine.data.model_facts import NO_LIMIT, PositionLimit
from tpu_engine.models.spec.shapes import Spec
from tpu_engine.models.spec.stacks import Stack
from tpu_engine.models.towers.kind import Tower

STACKED = "layers."
"""Weights with this prefix hold the tensors of all the layers of a kind along a first axis."""
ENCODER = STACKED + "encoder."
TOWER = STACKED + "vision."


class EncoderSettings(NamedTuple):
    """These settings describe T5's encoder. Both it and the decoder add a learned bias for each bucket of distances."""

    stack: Stack
    start_id: int  # In an example, the tokens before this one are the source.
    buckets: int
    max_distance: int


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
    plain_final_norm: bool = False  # If true, it scales by w, where the layers' norms use 1 + w.
    normed_embedding: bool = False  # If true, a token's embedding goes through a norm that has no weight.
    max_positions: int = 0  # A model with learned positions cannot go past this many.
    position_offset: int = 0
    exact_limit: PositionLimit = NO_LIMIT  # Past this it would compute otherwise, in a way that is not implemented.
    embed_dim: int = 0  # If this is set, embeddings have this width and are projected in and out.
    embed_scale: float = 1.0
    output_scale: float = 1.0
    logit_cap: float | None = None
    encoder: EncoderSettings | None = None
    vision: Tower | None = None
    per_layer: PerLayerEmbedding | None = None

    @property
    def position_limit(self) -> int:
        """Return the most tokens that a sequence can have, or 0 if there is no limit."""
        return self.limit.tokens

    @property
    def limit(self) -> PositionLimit:
        return PositionLimit(self.max_positions, "its table of positions") if self.max_positions else self.exact_limit

    @property
    def head_gates(self) -> dict[str, Spec]:
        """Describe the linear layers through which the head reads the streams, if there are several."""
        return self.streams.reading("final", self.hidden) if self.streams else {}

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
            found[TOWER] = self.vision.stack
        return found
