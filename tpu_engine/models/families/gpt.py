"""GPT-2, GPT-J, GPT-NeoX and OPT all have LayerNorm, biases and an ungated MLP."""

from dataclasses import replace

from tpu_engine.models.families.definition import (
    ATTENTION_LINEARS,
    HEADS,
    MLP_LINEARS,
    Family,
    in_layers,
    split_attention,
)
from tpu_engine.models.layers.attention import Attention
from tpu_engine.models.layers.mlp import Mlp
from tpu_engine.models.spec.architecture import Architecture
from tpu_engine.models.spec.block import Dropout
from tpu_engine.models.spec.config_values import Config, activation, require
from tpu_engine.models.spec.rope import plain_rope, read_rope
from tpu_engine.models.spec.stacks import uniform_layers


def _like_gpt2(config: Config, attention: Attention) -> Architecture:
    mlp = Mlp(
        width=config["n_inner"] or 4 * config["n_embd"],
        activation=activation(config, "activation_function"),
        gated=False,
        biased=MLP_LINEARS,
    )
    return Architecture(
        vocab=config["vocab_size"],
        hidden=config["n_embd"],
        groups=uniform_layers(config["n_layer"], attention, mlp),
        norm="layer",
        norm_eps=config["layer_norm_epsilon"],
        tied=config["tie_word_embeddings"],
        dropout=Dropout(config["embd_pdrop"], config["attn_pdrop"], config["resid_pdrop"]),
    )


def gpt2(config: Config) -> Architecture:
    # reorder_and_upcast_attn asks for float32 scores, which ours always are.
    require(config, add_cross_attention=(False,))
    attention = replace(
        split_attention(config["n_embd"], config["n_head"]),
        biased=ATTENTION_LINEARS,
        fused="whole",
        query_scale=None if config["scale_attn_weights"] else 1.0,
        scale_by_depth=config["scale_attn_by_inverse_layer_idx"],
    )
    return replace(_like_gpt2(config, attention), max_positions=config["n_positions"])


def gptj(config: Config) -> Architecture:
    rope = plain_rope(config["rotary_dim"], interleaved=True)
    attention = replace(split_attention(config["n_embd"], config["n_head"]), rope=rope)
    return replace(_like_gpt2(config, attention), block="shared", head_bias=True)


def gpt_neox(config: Config) -> Architecture:
    attention = split_attention(config["hidden_size"], config["num_attention_heads"])
    rope = dict(config["rope_parameters"])
    rotated = int(attention.head_dim * rope.pop("partial_rotary_factor", 1))
    attention = replace(
        attention,
        rope=read_rope(rope, rotated, config["max_position_embeddings"]),
        fused="grouped",
        biased=ATTENTION_LINEARS if config["attention_bias"] else (),
    )
    mlp = Mlp(
        width=config["intermediate_size"], activation=activation(config, "hidden_act"), gated=False, biased=MLP_LINEARS
    )
    return Architecture(
        vocab=config["vocab_size"],
        hidden=config["hidden_size"],
        groups=uniform_layers(config["num_hidden_layers"], attention, mlp),
        block="parallel" if config["use_parallel_residual"] else "serial",
        norm="layer",
        norm_eps=config["layer_norm_eps"],
        tied=config["tie_word_embeddings"],
        dropout=Dropout(config["hidden_dropout"], config["attention_dropout"], config["hidden_dropout"]),
    )


def opt(config: Config) -> Architecture:
    require(config, layerdrop=(0,))
    attention = split_attention(config["hidden_size"], config["num_attention_heads"])
    mlp = Mlp(width=config["ffn_dim"], activation=activation(config, "activation_function"), gated=False)
    if config["enable_bias"]:
        attention = replace(attention, biased=ATTENTION_LINEARS)
        mlp = replace(mlp, biased=MLP_LINEARS)
    return Architecture(
        vocab=config["vocab_size"],
        hidden=config["hidden_size"],
        groups=uniform_layers(config["num_hidden_layers"], attention, mlp),
        max_positions=config["max_position_embeddings"],
        position_offset=2,
        embed_dim=0 if config["word_embed_proj_dim"] == config["hidden_size"] else config["word_embed_proj_dim"],
        block="serial" if config["do_layer_norm_before"] else "post",
        final_norm=config["do_layer_norm_before"] and not config.get("_remove_final_layer_norm"),
        norm="layer" if config["layer_norm_elementwise_affine"] else "layer_bare",
        norm_eps=1e-5,
        tied=config["tie_word_embeddings"],
        dropout=Dropout(attention=config["attention_dropout"], residual=config["dropout"]),
    )


GPT2_MODULES = {
    "embed": "transformer.wte",
    "positions": "transformer.wpe",
    **in_layers("transformer.h", attn_norm="ln_1", qkv="attn.c_attn", o="attn.c_proj"),
    **in_layers("transformer.h", mlp_norm="ln_2", up="mlp.c_fc", down="mlp.c_proj"),
    "norm": "transformer.ln_f",
    **HEADS,
}
GPTJ_MODULES = {
    **GPT2_MODULES,
    **in_layers("transformer.h", q="attn.q_proj", k="attn.k_proj", v="attn.v_proj", o="attn.out_proj"),
    **in_layers("transformer.h", up="mlp.fc_in", down="mlp.fc_out"),
}
NEOX_MODULES = {
    "embed": "gpt_neox.embed_in",
    **in_layers("gpt_neox.layers", attn_norm="input_layernorm", mlp_norm="post_attention_layernorm"),
    **in_layers("gpt_neox.layers", qkv="attention.query_key_value", o="attention.dense"),
    **in_layers("gpt_neox.layers", up="mlp.dense_h_to_4h", down="mlp.dense_4h_to_h"),
    "norm": "gpt_neox.final_layer_norm",
    "head": "embed_out",
    "score": "score",
}
OPT_MODULES = {
    "embed": "model.decoder.embed_tokens",
    "positions": "model.decoder.embed_positions",
    **{name: f"model.decoder.{name}" for name in ("project_in", "project_out")},
    **in_layers("model.decoder.layers", attn_norm="self_attn_layer_norm", mlp_norm="final_layer_norm"),
    **in_layers("model.decoder.layers", **{name: f"self_attn.{name}_proj" for name in "qkv"}),
    **in_layers("model.decoder.layers", o="self_attn.out_proj", up="fc1", down="fc2"),
    "norm": "model.decoder.final_layer_norm",
    **HEADS,
}
MASKS = (".attn.bias", ".attention.bias", ".masked_bias", "rotary_emb.inv_freq")

FAMILIES = {
    "gpt2": Family(gpt2, "GPT2", GPT2_MODULES, MASKS, transposed=True),
    "gptj": Family(gptj, "GPTJ", GPTJ_MODULES, MASKS),
    "gpt_neox": Family(gpt_neox, "GPTNeoX", NEOX_MODULES, MASKS, renamed={"embed_out.": "lm_head."}),
    "opt": Family(opt, "OPT", OPT_MODULES, ("decoder.version",)),
}
