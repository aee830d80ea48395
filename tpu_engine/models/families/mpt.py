"""MPT."""

from tpu_engine.models.architecture import Alibi, Architecture
from tpu_engine.models.families.definition import HEADS, Config, Family, in_layers, require, sizes
from tpu_engine.models.rope import alibi_slopes


def mpt(config: Config) -> Architecture:
    # transformers accepts other values of most of these and leaves them out, so no reference says what they do.
    attention = config["attn_config"]
    require(config, expansion_ratio=(4,), no_bias=(True,), logit_scale=(None,), embedding_fraction=(1,))
    require(config, norm_type=("low_precision_layernorm", "layernorm"), resid_pdrop=(0,), emb_pdrop=(0,))
    require(attention, alibi=(True,), alibi_bias_max=(8,), attn_type=("multihead_attention",))
    require(attention, prefix_lm=(False,), qk_ln=(False,), attn_pdrop=(0,))
    return Architecture(
        **sizes(config["vocab_size"], config["d_model"], config["n_layers"], config["n_heads"]),
        mlp=4 * config["d_model"],
        rope=None,
        alibi=Alibi(alibi_slopes(config["n_heads"])),
        norm="layer_unbiased",
        norm_eps=config["layer_norm_epsilon"],
        gated=False,
        activation="gelu",
        fused="whole",
        qkv_clip=attention["clip_qkv"],
        query_scale=attention["softmax_scale"],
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
