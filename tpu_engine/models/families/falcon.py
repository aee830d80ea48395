"""Falcon, in the layouts of its 7B, 40B, 11B and RefinedWeb models."""

from tpu_engine.models.architecture import Alibi, Architecture
from tpu_engine.models.families.definition import (
    EVERY_LINEAR,
    HEADS,
    Config,
    Family,
    Modules,
    activation,
    in_layers,
    require,
    sizes,
)
from tpu_engine.models.rope import alibi_slopes, read_rope


def falcon(config: Config) -> Architecture:
    require(config, hidden_dropout=(0, None), attention_dropout=(0, None))
    heads, is_new = config["num_attention_heads"], config["new_decoder_architecture"]
    # The other combinations fail in transformers.
    if is_new:
        require(config, parallel_attn=(True,), num_ln_in_parallel_attn=(1, 2, None))
    elif config["parallel_attn"]:
        require(config, num_ln_in_parallel_attn=(1, None))
    kv_heads = config["num_kv_heads"] if is_new else 1 if config["multi_query"] else heads
    size = sizes(config["vocab_size"], config["hidden_size"], config["num_hidden_layers"], heads, kv_heads)
    rope = read_rope(config["rope_parameters"], size["head_dim"], config["max_position_embeddings"])
    two_norms = is_new and config["num_ln_in_parallel_attn"] != 1
    return Architecture(
        **size,
        mlp=config["ffn_hidden_size"],
        rope=None if config["alibi"] else rope,
        alibi=Alibi(alibi_slopes(heads), rounded=True) if config["alibi"] else None,
        block="parallel" if two_norms else "shared" if config["parallel_attn"] else "serial",
        norm="layer",
        norm_eps=config["layer_norm_epsilon"],
        gated=False,
        activation=activation(config, "activation"),
        fused="grouped",
        biased=EVERY_LINEAR * bool(config["bias"]),
        tied=config["tie_word_embeddings"],
    )


def modules(arch: Architecture) -> Modules:
    norms = ("ln_attn", "ln_mlp") if arch.block == "parallel" else ("input_layernorm", "post_attention_layernorm")
    return {
        "embed": "transformer.word_embeddings",
        **in_layers("transformer.h", qkv="self_attention.query_key_value", o="self_attention.dense"),
        **in_layers("transformer.h", up="mlp.dense_h_to_4h", down="mlp.dense_4h_to_h"),
        **in_layers("transformer.h", attn_norm=norms[0], mlp_norm=norms[1]),
        "norm": "transformer.ln_f",
        **HEADS,
    }


FAMILIES = {"falcon": Family(falcon, "Falcon", modules)}
