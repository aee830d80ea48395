"""What a family is, and what its entry is written with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tpu_engine.errors import BadInput
from tpu_engine.models.architecture import STACKED, Architecture

Config = dict[str, Any]
"""config.json with transformers' defaults and current key names, as `config.read_config` returns it."""

Modules = dict[str, str]
"""Our name for each module, and the checkpoint's. {} stands for the layer's number, and then for the expert's."""

ACTIVATION_NAMES = ("silu", "swish", "relu", "gelu", "gelu_pytorch_tanh", "gelu_new", "gelu_fast")
EVERY_LINEAR = ("q", "k", "v", "qkv", "o", "gate", "up", "down")
HEADS = {"head": "lm_head", "score": "score"}


@dataclass(frozen=True)
class Family:
    architecture: Callable[[Config], Architecture]
    classes: str  # What the names of its classes in transformers start with.
    modules: Modules | Callable[[Architecture], Modules]
    buffers: tuple[str, ...] = ("rotary_emb.inv_freq",)  # Endings of saved tensors that are not weights.
    copies: tuple[str, ...] = ()  # Modules under which the embedding may be saved too.
    transposed: bool = False  # Its blocks' kernels are saved as [in, out].
    renamed: dict[str, str] = field(default_factory=dict)  # Starts of names that transformers changes on loading.
    defaults: Config | None = None  # Of a preset, which transformers does not know.


def in_layers(start: str, prefix: str = STACKED, **names: str) -> Modules:
    return {prefix + ours: f"{start}.{{}}.{theirs}" for ours, theirs in names.items()}


def require(config: Config, **supported: tuple[Any, ...]) -> None:
    for key, values in supported.items():
        if config.get(key) not in values:
            choices = ", ".join(str(value) for value in values if value is not None)
            raise BadInput(
                f"config.json: {key} = {config.get(key)!r} is not supported" + f"; use {choices}" * bool(choices)
            )


def activation(config: Config, key: str) -> str:
    require(config, **{key: ACTIVATION_NAMES})
    return config[key]


def sizes(vocab: int, hidden: int, layers: int, heads: int, kv_heads: int | None = None) -> dict[str, Any]:
    """For a model whose heads split the hidden size between them."""
    if hidden % heads:
        raise BadInput(f"config.json: {heads} attention heads do not divide the hidden size {hidden}")
    split = {"heads": heads, "kv_heads": kv_heads or heads, "head_dim": hidden // heads}
    return {"vocab": vocab, "hidden": hidden, "layers": layers, **split}
