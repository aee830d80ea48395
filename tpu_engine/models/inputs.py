"""These records hold what goes into a model, and what its layers are told about it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from jax import Array
from jax.sharding import Mesh

from tpu_engine.models.kernels.grouped import GroupedKernel

CacheEntry = dict[str, Array]
Cache = dict[str, CacheEntry]
"""A cache has an entry for each layer kind that keeps a state while sampling. `cache.py` makes and moves its rows."""


@dataclass(frozen=True, kw_only=True)
class ModuleSettings:
    """Modules and kernels need only these settings, which say where and how to compute. `Setup` adds the model."""

    mesh: Mesh
    dtype: str = "float32"
    attention: str = "vanilla"
    grouped: GroupedKernel = "tiled"  # The experts use this kernel.
    remat: str = "none"
    lora_scale: float = 1.0
    lora_dropout: float = 0.0
    dropout: bool = True  # If this is false, the architecture's dropout rates do not apply in training.
    short_examples: bool = False  # This is true if rows are packed with examples that suit a small block of attention.
    block_limit: int = 1024  # No kernel that attends in blocks takes more queries at once.


class Branches(NamedTuple):
    """An example with branches holds a prompt once and several answers. An answer sees the prompt and itself."""

    numbers: Array  # [batch, length]. A prompt's tokens have 0, and its answers have 1, 2 and so on.
    answers: int
    span: int  # At most this many tokens of a row are in a prompt or have any one number.


class Images(NamedTuple):
    """These are a row's images, end to end, as the vision tower takes them."""

    image_at: Array  # [batch, length]. An image token has its index among the row's image tokens here, and text -1.
    # [batch, image tokens, 5]. A token has its image's number (0 is padding), its row and its column in that image,
    # and that image's height and width.
    places: Array
    patches: Array  # These bytes are [batch, image tokens, patches a token, values].
    normalization: Array  # [batch, 1, 2, channels]


class EncodedImages(NamedTuple):
    """This is what the tower has made of a row's images, at each token of the row. Text has places of zeros."""

    places: Array  # [batch, length, 5]
    embeddings: Array  # [batch, length, levels, hidden]. The first level is the input, and any others go to layers.


class Tokens(NamedTuple):
    """This is the decoder's input. Its first three arrays are [batch, length]."""

    ids: Array
    positions: Array  # Positions count from the start of the token's example.
    segments: Array  # Each example of the row has a number, and 0 is padding.
    branches: Branches | None = None
    images: Images | EncodedImages | None = None
    # With an encoder, these index the source's tokens and the target's in the row, and -1 is padding.
    sides: tuple[Array, Array] | None = None


class AttentionOptions(NamedTuple):
    """These options change plain causal attention. `spec/kernel_choice.py` says which kernel supports each."""

    causal: bool = True
    keys: Tokens | None = None  # These are the keys' positions and segments, if they are not the queries'.
    window: int | None = None
    ignores_window: Array | None = None  # This boolean is set where only some of the scanned layers use the window.
    ahead: Array | None = None  # [batch, length]. Despite causality, a token sees so many of those after it.
    most_ahead: int = 0  # None sees more.
    keys_end_in_values: bool = False  # A cached key goes on with its value, as with a latent that serves as both.
    soft_cap: float | None = None
    sinks: Array | None = None  # [heads]. A sink is the score of one more key, which has no value.
    # It maps query and key positions to [batch, heads, queries, keys].
    bias: Callable[[Array, Array], Array] | None = None
    dropout: float = 0.0
    seeds: Array | None = None
    key_seeds: Array | None = None  # Without these, the keys have the queries' seeds.


CAUSAL = AttentionOptions()


class EncodedSource(NamedTuple):
    """Cross-attention reads the encoder's output from this record."""

    tokens: Tokens
    hidden: Array | None = None  # It is none when the cache holds its keys and values.
    seeds: Array | None = None


class Context(NamedTuple):
    """All the layers of a stack are given this, beside the hidden states."""

    tokens: Tokens
    seeds: Array | None = None  # [batch, length]. Dropout uses them, and they are None outside training.
    attention: AttentionOptions = CAUSAL
    # [batch, length, pairs]. It is set where RoPE's pairs do not all use the token's position.
    rope_positions: Array | None = None
    # Layers with a window use these segments where a window is a set of tokens and not a distance.
    window_segments: Array | None = None
    source: EncodedSource | None = None
    per_layer_inputs: Array | None = None  # [batch, length, layers, width]
    ahead_needs_window: bool = False  # If true, only the layers with a window let tokens see ahead.
    after_layers: Array | None = None  # [batch, length, layers, hidden]. Each first layer's output has its own added.
