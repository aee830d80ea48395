"""Families take values from a config with these helpers, which refuse by name what we do not implement."""

from typing import Any

from tpu_engine.data.model_facts import ModelConfig
from tpu_engine.errors import BadInput

Config = ModelConfig
"""A config is config.json or a part of it, with transformers' defaults and current key names filled in."""

ACTIVATION_NAMES = ("silu", "swish", "relu", "relu2", "gelu", "gelu_pytorch_tanh", "gelu_new", "gelu_fast")


def require(config: Config, **supported: tuple[Any, ...]) -> None:
    """Refuse a config unless each named key has one of the given values. None stands for a key that is absent."""
    for key, values in supported.items():
        if config.get(key) not in values:
            problem = f"config.json: {key} = {config.get(key)!r} is not supported"
            choices = ", ".join(str(value) for value in values if value is not None)
            raise BadInput(f"{problem}; use {choices}" if choices else problem)


def activation(config: Config, key: str) -> str:
    require(config, **{key: ACTIVATION_NAMES})
    return config[key]


def head_dim(hidden: int, heads: int) -> int:
    """Return the size of a head, for a model whose heads split the hidden size between them."""
    if hidden % heads:
        raise BadInput(f"config.json: {heads} attention heads do not divide the hidden size {hidden}")
    return hidden // heads
