"""This family reads Falcon's 7B, 40B, 11B and RefinedWeb variants."""

from dataclasses import replace
from typing import Literal

from tpu_engine.models.families.definition import (
    ATTENTION_LINEARS,
    HEADS,
    MLP_LINEARS,
    Family,
    Modules,
    in_layers,
    split_attention,
)
from tpu_engine.models.layers.attention import Attention
from tpu_engine.models.layers.mlp import Mlp
from tpu_engine.models.spec.architecture import Architecture
from tpu_engine.models.spec.config_values import Config, activation, require
from tpu_engine.models.spec.rope import Alibi, alibi_slopes, read_rope
from tpu_engine.models.spec.stacks import uniform_layers


def falcon(config: Config) -> Architecture:
    require(config, hidden_dropout=(0, None), attention_dropout=(0, None))
    # The other combinations fail in transformers.
    if config["new_decoder_architecture"]:
        require(config, parallel_attn=(True,), num_ln_in_parallel_attn=(1, 2, None))
    elif config["parallel_attn"]:
        require(config, num_ln_in_parallel_attn=(1, None))
    mlp = Mlp(
        width=config["ffn_hidden_size"],
        activation=activation(config, "activation"),
        gated=False,
        biased=MLP_LINEARS if config["bias"] else (),
    )
    return Architecture(
        vocab=config["vocab_size"],
        hidden=config["hidden_size"],
        groups=uniform_layers(config["num_hidden_layers"], _attention(config), mlp),
        block=_block(config),
        norm="layer",
        norm_eps=config["layer_norm_epsilon"],
        tied=config["tie_word_embeddings"],
    )


def _attention(config: Config) -> Attention:
    heads = config["num_attention_heads"]
    if config["new_decoder_architecture"]:
        kv_heads = config["num_kv_heads"]
    elif config["multi_query"]:
        kv_heads = 1
    else:
        kv_heads = heads
    attention = split_attention(config["hidden_size"], heads, kv_heads)
    attention = replace(attention, fused="grouped", biased=ATTENTION_LINEARS if config["bias"] else ())
    rope = read_rope(config["rope_parameters"], attention.head_dim, config["max_position_embeddings"])
    if config["alibi"]:
        return replace(attention, alibi=Alibi(alibi_slopes(heads), rounded=True))
    return replace(attention, rope=rope)


def _block(config: Config) -> Literal["parallel", "shared", "serial"]:
    if config["new_decoder_architecture"] and config["num_ln_in_parallel_attn"] != 1:
        return "parallel"
    return "shared" if config["parallel_attn"] else "serial"


def modules(config: Config) -> Modules:
    if _block(config) == "parallel":
        norms = {"attn_norm": "ln_attn", "mlp_norm": "ln_mlp"}
    else:
        norms = {"attn_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
    return {
        "embed": "transformer.word_embeddings",
        **in_layers("transformer.h", qkv="self_attention.query_key_value", o="self_attention.dense"),
        **in_layers("transformer.h", up="mlp.dense_h_to_4h", down="mlp.dense_4h_to_h"),
        **in_layers("transformer.h", **norms),
        "norm": "transformer.ln_f",
        **HEADS,
    }


FAMILIES = {"falcon": Family(falcon, "Falcon", modules)}
