"""Mistral, Qwen, Gemma, SmolLM3 and their mixtures of experts differ from Llama in only a few switches."""

from dataclasses import replace

from tpu_engine.errors import BadInput
from tpu_engine.models.families import gemma_towers
from tpu_engine.models.families.definition import (
    ATTENTION_LINEARS,
    FUSED_EXPERTS,
    HEADS,
    MLP_LINEARS,
    Family,
    Modules,
    expert_pairs,
    in_layers,
)
from tpu_engine.models.families.multimodal import like_llava
from tpu_engine.models.layers.attention import Attention
from tpu_engine.models.layers.experts import Experts
from tpu_engine.models.layers.kind import LayerKind
from tpu_engine.models.layers.mlp import Mlp
from tpu_engine.models.spec.architecture import Architecture
from tpu_engine.models.spec.block import Dropout
from tpu_engine.models.spec.config_values import Config, activation, require
from tpu_engine.models.spec.rope import read_rope
from tpu_engine.models.spec.stacks import uniform_layers


def like_llama(config: Config, attention: Attention, feed_forward: LayerKind) -> Architecture:
    return Architecture(
        vocab=config["vocab_size"],
        hidden=config["hidden_size"],
        groups=uniform_layers(config["num_hidden_layers"], attention, feed_forward),
        norm_eps=config["rms_norm_eps"],
        tied=config["tie_word_embeddings"],
        dropout=Dropout(attention=config["attention_dropout"] or 0.0),
    )


def head_dim_of(config: Config) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def read_attention(
    config: Config, biased: tuple[str, ...] = (), *, partial_rope: bool = False, allows_longrope: bool = False
) -> Attention:
    """Read the attention of a config whose keys are Llama's.

    With `partial_rope`, `partial_rotary_factor` is obeyed. A family that `allows_longrope` must set `exact_limit`.
    """
    head_dim = head_dim_of(config)
    rope = dict(config["rope_parameters"])
    rotated = int(head_dim * rope.pop("partial_rotary_factor", 1)) if partial_rope else head_dim
    return Attention(
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        head_dim=head_dim,
        rope=read_rope(rope, rotated, config["max_position_embeddings"], allows_longrope=allows_longrope),
        biased=biased,
    )


def attention_biases(config: Config) -> tuple[str, ...]:
    return ATTENTION_LINEARS if config["attention_bias"] else ()


def with_layer_types(attention: Attention, config: Config) -> Attention:
    for layer_type in config["layer_types"]:
        require({"layer_types": layer_type}, layer_types=("full_attention", "sliding_attention"))
    full = tuple(i for i, layer_type in enumerate(config["layer_types"]) if layer_type == "full_attention")
    if len(full) == config["num_hidden_layers"]:
        return attention
    if not config["sliding_window"]:
        raise BadInput("config.json: layer_types has sliding_attention, and there is no sliding_window in use")
    return replace(attention, window=config["sliding_window"], full_layers=full)


def read_mlp(config: Config, activation_key: str = "hidden_act") -> Mlp:
    return Mlp(width=config["intermediate_size"], activation=activation(config, activation_key))


def read_experts(config: Config, width: int, renormalised: bool) -> Experts:
    number = config.get("num_local_experts") or config["num_experts"]
    chosen = config["num_experts_per_tok"]
    if not 0 < chosen <= number:
        raise BadInput(f"config.json: num_experts_per_tok is {chosen}, and there are {number} experts")
    return Experts(
        width=width,
        number=number,
        chosen=chosen,
        renormalised=renormalised,
        balance=config["router_aux_loss_coef"],
        activation=activation(config, "hidden_act"),
    )


def llama(config: Config) -> Architecture:
    mlp = replace(read_mlp(config), biased=MLP_LINEARS if config["mlp_bias"] else ())
    return like_llama(config, read_attention(config, attention_biases(config)), mlp)


def mistral_attention(config: Config) -> Attention:
    require(config, layer_types=(None,))
    return replace(read_attention(config), window=config["sliding_window"])


def mistral(config: Config) -> Architecture:
    return like_llama(config, mistral_attention(config), read_mlp(config))


def mixtral(config: Config) -> Architecture:
    require(config, router_jitter_noise=(0,))
    experts = read_experts(config, config["intermediate_size"], renormalised=True)
    return like_llama(config, mistral_attention(config), experts)


def qwen2(config: Config) -> Architecture:
    attention = with_layer_types(read_attention(config, ("q", "k", "v")), config)
    return like_llama(config, attention, read_mlp(config))


def qwen3(config: Config) -> Architecture:
    attention = replace(read_attention(config, attention_biases(config)), qk_norm=True)
    return like_llama(config, with_layer_types(attention, config), read_mlp(config))


def qwen3_moe(config: Config) -> Architecture:
    require(config, decoder_sparse_step=(1,), mlp_only_layers=([], None))
    attention = replace(read_attention(config, attention_biases(config)), qk_norm=True, window=config["sliding_window"])
    experts = read_experts(config, config["moe_intermediate_size"], renormalised=config["norm_topk_prob"])
    return like_llama(config, attention, experts)


def _gemma_attention(config: Config) -> Attention:
    require(config, use_bidirectional_attention=(False, None))
    return replace(
        with_layer_types(read_attention(config, attention_biases(config)), config),
        query_scale=config["query_pre_attn_scalar"] ** -0.5,
        score_cap=config["attn_logit_softcapping"],
    )


def _like_gemma(config: Config, attention: Attention) -> Architecture:
    return replace(
        like_llama(config, attention, read_mlp(config, "hidden_activation")),
        block="sandwich",
        norm="rms_plus_one",
        embed_scale=config["hidden_size"] ** 0.5,
        logit_cap=config["final_logit_softcapping"],
    )


def gemma2(config: Config) -> Architecture:
    return _like_gemma(config, _gemma_attention(config))


def gemma3(config: Config) -> Architecture:
    require(config, attn_logit_softcapping=(None,))  # transformers accepts it and leaves it out.
    ropes = config["rope_parameters"]
    full = _gemma_attention(config | {"rope_parameters": ropes["full_attention"]})
    sliding = _gemma_attention(config | {"rope_parameters": ropes["sliding_attention"]})
    return _like_gemma(config, replace(full, qk_norm=True, window_rope=sliding.rope if full.window else None))


def gemma3_with_towers(config: Config) -> Architecture:
    require(config, final_logit_softcapping=(None,))  # transformers applies it only in a model without towers.
    return gemma3(config)


def smollm3(config: Config) -> Architecture:
    if "sliding_attention" in config["layer_types"]:
        require(config, use_sliding_window=(True,))
    unrotated = tuple(depth for depth in range(config["num_hidden_layers"]) if not config["no_rope_layers"][depth])
    attention = with_layer_types(read_attention(config, attention_biases(config)), config)
    mlp = replace(read_mlp(config), biased=MLP_LINEARS if config["mlp_bias"] else ())
    return like_llama(config, replace(attention, unrotated_layers=unrotated), mlp)


def layer_modules(**names: str) -> Modules:
    return in_layers("model.layers", **names)


def mixture_modules(block: str, **names: str) -> Modules:
    experts = {f"experts.{ours}": f"{block}.experts.{{}}.{theirs}" for ours, theirs in names.items()}
    return MODULES | layer_modules(router=f"{block}.gate", **experts, **expert_pairs("mlp.experts"))


MODULES = {
    "embed": "model.embed_tokens",
    **layer_modules(attn_norm="input_layernorm", mlp_norm="post_attention_layernorm"),
    **layer_modules(**{name: f"self_attn.{name}_proj" for name in "qkvo"}),
    **layer_modules(q_norm="self_attn.q_norm", k_norm="self_attn.k_norm"),
    **layer_modules(gate="mlp.gate_proj", up="mlp.up_proj", down="mlp.down_proj"),
    "norm": "model.norm",
    **HEADS,
}
GEMMA_MODULES = MODULES | layer_modules(
    attn_out_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_out_norm="post_feedforward_layernorm",
)
QWEN_MOE_MODULES = mixture_modules("mlp", gate="gate_proj", up="up_proj", down="down_proj")

FAMILIES = {
    "llama": Family(llama, "Llama", MODULES),
    "mistral": Family(mistral, "Mistral", MODULES),
    "qwen2": Family(qwen2, "Qwen2", MODULES),
    "qwen3": Family(qwen3, "Qwen3", MODULES),
    "gemma2": Family(gemma2, "Gemma2", GEMMA_MODULES),
    "gemma3_text": Family(gemma3, "Gemma3Text", GEMMA_MODULES),
    "gemma3": like_llava(Family(gemma3_with_towers, "Gemma3Text", GEMMA_MODULES), "Gemma3", gemma_towers.GEMMA3),
    "smollm3": Family(smollm3, "SmolLM3", MODULES),
    "mixtral": Family(mixtral, "Mixtral", mixture_modules("block_sparse_moe", gate="w1", up="w3", down="w2")),
    "qwen3_moe": Family(qwen3_moe, "Qwen3Moe", QWEN_MOE_MODULES, fused=FUSED_EXPERTS),
}
