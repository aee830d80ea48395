"""Presets are architectures to train from scratch.

transformers has no class for them, and their tensors are named as Llama's are.
"""

from dataclasses import replace

from tpu_engine.models.families.definition import (
    Family,
    split_attention,
)
from tpu_engine.models.families.llama_like import MODULES
from tpu_engine.models.layers.attention import Attention
from tpu_engine.models.layers.mlp import Mlp
from tpu_engine.models.spec.architecture import Architecture
from tpu_engine.models.spec.config_values import Config
from tpu_engine.models.spec.rope import Alibi, alibi_slopes, plain_rope
from tpu_engine.models.spec.stacks import uniform_layers

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": None,
    "layer_norm_eps": 1e-5,
    "initializer_range": 0.02,
}


def _preset(config: Config, attention: Attention, gated: bool) -> Architecture:
    mlp = Mlp(width=config["intermediate_size"] or 4 * config["hidden_size"], gated=gated)
    return Architecture(
        vocab=config["vocab_size"],
        hidden=config["hidden_size"],
        groups=uniform_layers(config["num_hidden_layers"], attention, mlp),
        norm_eps=config["layer_norm_eps"],
    )


def palm(config: Config) -> Architecture:
    attention = split_attention(config["hidden_size"], config["num_attention_heads"], kv_heads=1)
    attention = replace(attention, rope=plain_rope(attention.head_dim, config["rope_theta"], interleaved=True))
    return replace(_preset(config, attention, gated=True), block="shared", tied=True)


def lucid(config: Config) -> Architecture:
    attention = split_attention(config["hidden_size"], config["num_attention_heads"])
    attention = replace(attention, alibi=Alibi(alibi_slopes(attention.heads)))
    return replace(_preset(config, attention, gated=False), norm="layer_unbiased")


FAMILIES = {
    "palm": Family(palm, "Palm", MODULES, defaults=DEFAULTS | {"rope_theta": 10000.0}),
    "lt": Family(lucid, "Lt", MODULES, defaults=DEFAULTS),
}
