"""Llama, and the families that differ from it in a few switches: Mistral, Qwen, Gemma and their mixtures."""

from dataclasses import replace

from tpu_engine.errors import BadInput
from tpu_engine.models.architecture import Architecture, Dropout, Experts
from tpu_engine.models.families.definition import HEADS, Config, Family, Modules, activation, in_layers, require
from tpu_engine.models.rope import read_rope


def _like_llama(config: Config, biased: tuple[str, ...] = (), act: str = "hidden_act") -> Architecture:
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return Architecture(
        vocab=config["vocab_size"],
        hidden=config["hidden_size"],
        mlp=config["intermediate_size"],
        layers=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        head_dim=head_dim,
        rope=read_rope(config["rope_parameters"], head_dim, config["max_position_embeddings"]),
        norm_eps=config["rms_norm_eps"],
        activation=activation(config, act),
        biased=biased,
        tied=config["tie_word_embeddings"],
        dropout=Dropout(attention=config["attention_dropout"] or 0.0),
    )


def _attention_biases(config: Config) -> tuple[str, ...]:
    return ("q", "k", "v", "o") * config["attention_bias"]


def _with_layer_types(arch: Architecture, config: Config) -> Architecture:
    for kind in config["layer_types"]:
        require({"layer_types": kind}, layer_types=("full_attention", "sliding_attention"))
    full = tuple(i for i, kind in enumerate(config["layer_types"]) if kind == "full_attention")
    if len(full) == arch.layers:
        return arch
    if not config["sliding_window"]:
        raise BadInput("config.json: layer_types has sliding_attention, and there is no sliding_window in use")
    return replace(arch, window=config["sliding_window"], full_layers=full)


def llama(config: Config) -> Architecture:
    return _like_llama(config, _attention_biases(config) + ("gate", "up", "down") * config["mlp_bias"])


def mistral(config: Config) -> Architecture:
    require(config, layer_types=(None,))
    return replace(_like_llama(config), window=config["sliding_window"])


def qwen2(config: Config) -> Architecture:
    return _with_layer_types(_like_llama(config, ("q", "k", "v")), config)


def qwen3(config: Config) -> Architecture:
    return replace(_with_layer_types(_like_llama(config, _attention_biases(config)), config), qk_norm=True)


def gemma2(config: Config) -> Architecture:
    require(config, use_bidirectional_attention=(False, None))
    return replace(
        _with_layer_types(_like_llama(config, _attention_biases(config), "hidden_activation"), config),
        block="sandwich",
        norm="rms_plus_one",
        embed_scale=config["hidden_size"] ** 0.5,
        query_scale=config["query_pre_attn_scalar"] ** -0.5,
        score_cap=config["attn_logit_softcapping"],
        logit_cap=config["final_logit_softcapping"],
    )


def gemma3(config: Config) -> Architecture:
    require(config, attn_logit_softcapping=(None,))  # transformers accepts it and leaves it out.
    full, sliding = (
        gemma2(config | {"rope_parameters": config["rope_parameters"][kind]})
        for kind in ("full_attention", "sliding_attention")
    )
    return replace(full, qk_norm=True, window_rope=sliding.rope if full.window else None)


def _experts(config: Config, renormalised: bool) -> Experts:
    number, chosen = config.get("num_local_experts") or config["num_experts"], config["num_experts_per_tok"]
    if not 0 < chosen <= number:
        raise BadInput(f"config.json: num_experts_per_tok is {chosen}, and there are {number} experts")
    return Experts(number, chosen, renormalised, config["router_aux_loss_coef"])


def mixtral(config: Config) -> Architecture:
    require(config, router_jitter_noise=(0,))
    return replace(mistral(config), experts=_experts(config, True))


def qwen3_moe(config: Config) -> Architecture:
    require(config, decoder_sparse_step=(1,), mlp_only_layers=([], None))  # One scan needs like layers.
    return replace(
        _like_llama(config, _attention_biases(config)),
        mlp=config["moe_intermediate_size"],
        qk_norm=True,
        window=config["sliding_window"],
        experts=_experts(config, config["norm_topk_prob"]),
    )


def _layers(**names: str) -> Modules:
    return in_layers("model.layers", **names)


def _mixture(block: str, **names: str) -> Modules:
    experts = {f"experts.{ours}": f"{block}.experts.{{}}.{theirs}" for ours, theirs in names.items()}
    return MODULES | _layers(router=f"{block}.gate", **experts)


MODULES = {
    "embed": "model.embed_tokens",
    **_layers(attn_norm="input_layernorm", mlp_norm="post_attention_layernorm"),
    **_layers(**{name: f"self_attn.{name}_proj" for name in "qkvo"}),
    **_layers(q_norm="self_attn.q_norm", k_norm="self_attn.k_norm"),
    **_layers(gate="mlp.gate_proj", up="mlp.up_proj", down="mlp.down_proj"),
    "norm": "model.norm",
    **HEADS,
}
GEMMA_MODULES = MODULES | _layers(
    attn_out_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_out_norm="post_feedforward_layernorm",
)

FAMILIES = {
    "llama": Family(llama, "Llama", MODULES),
    "mistral": Family(mistral, "Mistral", MODULES),
    "qwen2": Family(qwen2, "Qwen2", MODULES),
    "qwen3": Family(qwen3, "Qwen3", MODULES),
    "gemma2": Family(gemma2, "Gemma2", GEMMA_MODULES),
    "gemma3_text": Family(gemma3, "Gemma3Text", GEMMA_MODULES),
    "mixtral": Family(mixtral, "Mixtral", _mixture("block_sparse_moe", gate="w1", up="w3", down="w2")),
    "qwen3_moe": Family(qwen3_moe, "Qwen3Moe", _mixture("mlp", gate="gate_proj", up="up_proj", down="down_proj")),
}
