"""This module defines `Family`, and the helpers with which a family's entry is written."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tpu_engine.data.images.processor import ImageProcessor
from tpu_engine.models.layers.attention import Attention
from tpu_engine.models.spec import expert_lora
from tpu_engine.models.spec.architecture import STACKED, Architecture
from tpu_engine.models.spec.config_values import Config, head_dim, require
from tpu_engine.models.towers.kind import Tower

Modules = dict[str, str]
"""This maps our module names to the checkpoint's. {} stands for the layer's number, and then for the expert's."""

ATTENTION_LINEARS = ("q", "k", "v", "qkv", "o")
MLP_LINEARS = ("gate", "up", "down")
FUSED_EXPERTS = {"gate_up_proj": ("gate_proj.weight", "up_proj.weight"), "down_proj": ("down_proj.weight",)}
HEADS = {"head": "lm_head", "score": "score"}


@dataclass(frozen=True)
class Vision:
    """This says how to read a family's vision tower, from the whole config and from the tensors."""

    processor: Callable[[Config], ImageProcessor]  # It refuses nothing, since a run on text alone calls it too.
    tower: Callable[[Config, Architecture], Tower]  # It is given the text model too.
    modules: Modules
    # A carried tower is part of the model only in work that has images. Its tensors are converted as they are.
    is_carried: bool = True


@dataclass(frozen=True)
class Family:
    """A family says how to read the config and the tensors of one `model_type`."""

    architecture: Callable[[Config], Architecture]
    classes: str  # The names of its classes in transformers start with this.
    modules: Modules | Callable[[Config], Modules]
    buffers: tuple[str, ...] = ("rotary_emb.inv_freq",)  # Saved tensors whose names end so are not weights.
    copies: tuple[str, ...] = ()  # The embedding may be saved under these modules too.
    transposed: bool = False  # Its layers' kernels are saved as [in, out].
    renamed: dict[str, str] = field(default_factory=dict)  # transformers changes these prefixes on loading.
    # Tensors that match these patterns do not train, and an export copies them from the source.
    carried: tuple[str, ...] = ()
    # A layer that has this tensor only drafts tokens for speculative decoding, and is carried too.
    draft_tensor: str | None = None
    # This maps a tensor of all the experts to what each expert has in it.
    fused: dict[str, tuple[str, ...]] = field(default_factory=dict)
    expert_parameters: tuple[str, ...] = ("gate_up_proj", "down_proj")  # PEFT adapts the experts under these names.
    # PEFT would take these targets for the experts too, so an adapter names them with the modules that hold them.
    ambiguous_targets: tuple[str, ...] = ()
    is_always_fused: bool = False  # transformers does not know its experts' own names.
    may_transpose_fused: bool = False  # Its files may have each expert's part of a fused tensor as [in, out].
    vision: Vision | None = None
    has_linear_router: bool = False  # PEFT adapts such a router as a module, and any other as a parameter.
    defaults: Config | None = None  # Only a preset, which transformers does not know, has its defaults here.


def in_layers(start: str, prefix: str = STACKED, **names: str) -> Modules:
    """Return the entries for modules that the checkpoint has in each layer, under `start.NUMBER.`."""
    return {prefix + ours: f"{start}.{{}}.{theirs}" for ours, theirs in names.items()}


def expert_pairs(loaded: str) -> dict[str, str]:
    """Name PEFT's LoRA pairs for the experts' module `loaded`, which it wraps once for each parameter."""
    return {expert_lora.GATE_UP_PAIR: f"{loaded}.base_layer", expert_lora.DOWN_PAIR: loaded}


def split_attention(hidden: int, heads: int, kv_heads: int | None = None) -> Attention:
    """Return plain attention whose heads split the hidden size between them."""
    return Attention(heads=heads, kv_heads=kv_heads or heads, head_dim=head_dim(hidden, heads))


def tower_theta(vision: Config) -> float:
    """Read the base of a vision tower's RoPE, which turns with a patch's row and its column."""
    require(vision["rope_parameters"], rope_type=("axial", "default"))
    return vision["rope_parameters"]["rope_theta"]
