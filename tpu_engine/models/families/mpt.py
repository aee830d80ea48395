"""MPT has ALiBi, LayerNorm without biases, and one fused projection for q, k and v."""

from dataclasses import replace

from tpu_engine.models.families.definition import (
    HEADS,
    Family,
    in_layers,
    split_attention,
)
from tpu_engine.models.layers.mlp import Mlp
from tpu_engine.models.spec.architecture import Architecture
from tpu_engine.models.spec.config_values import Config, require
from tpu_engine.models.spec.rope import Alibi, alibi_slopes
from tpu_engine.models.spec.stacks import uniform_layers


def mpt(config: Config) -> Architecture:
    # transformers accepts other values of most of these and leaves them out, so no reference says what they do.
    settings = config["attn_config"]
    require(config, expansion_ratio=(4,), no_bias=(True,), logit_scale=(None,), embedding_fraction=(1,))
    require(config, norm_type=("low_precision_layernorm", "layernorm"), resid_pdrop=(0,), emb_pdrop=(0,))
    require(settings, alibi=(True,), alibi_bias_max=(8,), attn_type=("multihead_attention",))
    require(settings, prefix_lm=(False,), qk_ln=(False,), attn_pdrop=(0,))
    attention = replace(
        split_attention(config["d_model"], config["n_heads"]),
        alibi=Alibi(alibi_slopes(config["n_heads"])),
        fused="whole",
        qkv_clip=settings["clip_qkv"],
        query_scale=settings["softmax_scale"],
    )
    mlp = Mlp(width=4 * config["d_model"], activation="gelu", gated=False)
    return Architecture(
        vocab=config["vocab_size"],
        hidden=config["d_model"],
        groups=uniform_layers(config["n_layers"], attention, mlp),
        norm="layer_unbiased",
        norm_eps=config["layer_norm_epsilon"],
        tied=config["tie_word_embeddings"],
    )


MODULES = {
    "embed": "transformer.wte",
    **in_layers("transformer.blocks", attn_norm="norm_1", qkv="attn.Wqkv", o="attn.out_proj"),
    **in_layers("transformer.blocks", mlp_norm="norm_2", up="ffn.up_proj", down="ffn.down_proj"),
    "norm": "transformer.norm_f",
    **HEADS,
}

FAMILIES = {"mpt": Family(mpt, "Mpt", MODULES)}
