"""DeepSeek-V3 and GLM's mixtures of experts have a sigmoid router, a shared expert, and a few dense layers first."""

import math
from dataclasses import replace

from tpu_engine.models.families import llama_like
from tpu_engine.models.families.definition import FUSED_EXPERTS, MLP_LINEARS, Family, in_layers
from tpu_engine.models.layers.attention import Attention
from tpu_engine.models.layers.latent_attention import LatentAttention
from tpu_engine.models.layers.mlp import Mlp
from tpu_engine.models.layers.sigmoid_experts import SigmoidExperts
from tpu_engine.models.spec.architecture import STACKED, Architecture
from tpu_engine.models.spec.config_values import Config, activation, require
from tpu_engine.models.spec.rope import read_rope
from tpu_engine.models.spec.stacks import repeating_layers

DENSE = "dense."


def read_sigmoid_experts(config: Config, shared: Mlp) -> SigmoidExperts:
    """Read routed experts that have the activation of the `shared` one."""
    # These keys are of the makers' own code, and transformers leaves them out.
    require(config, scoring_func=("sigmoid", None), topk_method=("noaux_tc", None), moe_layer_freq=(1, None))
    return SigmoidExperts(
        width=config["moe_intermediate_size"],
        number=config["n_routed_experts"],
        chosen=config["num_experts_per_tok"],
        renormalised=bool(config["norm_topk_prob"]),
        balance=0.0,
        activation=shared.activation,
        groups=config["n_group"] or 1,
        chosen_groups=config["topk_group"] or 1,
        scale=config["routed_scaling_factor"],
        shared=shared,
        biased=shared.biased,
    )


def _latent_attention(config: Config) -> LatentAttention:
    heads = config["num_attention_heads"]
    rotated = config["qk_rope_head_dim"]
    require(config, num_key_value_heads=(heads,))
    parameters = config["rope_parameters"]
    rope = read_rope(parameters, rotated, config["max_position_embeddings"])
    key_dim = rotated + config["qk_nope_head_dim"]
    # YaRN's amplitude reaches only the rotated part. These models sharpen the whole score.
    sharpening = 1 + 0.1 * (parameters.get("mscale_all_dim") or 0) * math.log(max(parameters.get("factor") or 1, 1))
    return LatentAttention(
        heads=heads,
        kv_heads=heads,
        head_dim=max(key_dim, config["v_head_dim"]),
        rope=replace(rope, interleaved=bool(config["rope_interleave"])),
        query_scale=sharpening**2 / math.sqrt(key_dim),
        biased=("q_down", "kv_down", "o") if config["attention_bias"] else (),
        query_rank=config["q_lora_rank"],
        latent=config["kv_lora_rank"],
        rotated_dim=rotated,
        plain_dim=config["qk_nope_head_dim"],
        value_dim=config["v_head_dim"],
    )


def _with_experts(config: Config, attention: Attention, are_sparse: list[bool]) -> Architecture:
    if not config["n_shared_experts"]:
        require(config, n_shared_experts=(1,))
    shared_width = config["moe_intermediate_size"] * config["n_shared_experts"]
    sparse = read_sigmoid_experts(config, Mlp(width=shared_width, activation=activation(config, "hidden_act")))
    dense = replace(llama_like.read_mlp(config), prefix=DENSE)
    groups = repeating_layers([(attention, sparse if is_sparse else dense) for is_sparse in are_sparse])
    return replace(llama_like.like_llama(config, attention, dense), groups=groups)


def _after_dense_layers(config: Config) -> list[bool]:
    return [depth >= config["first_k_dense_replace"] for depth in range(config["num_hidden_layers"])]


def deepseek_v3(config: Config) -> Architecture:
    return _with_experts(config, _latent_attention(config), _after_dense_layers(config))


def glm4_moe_lite(config: Config) -> Architecture:
    layer_types = config["mlp_layer_types"][: config["num_hidden_layers"]]
    for layer_type in layer_types:
        require({"mlp_layer_types": layer_type}, mlp_layer_types=("dense", "sparse"))
    return _with_experts(config, _latent_attention(config), [each == "sparse" for each in layer_types])


def glm4_moe(config: Config) -> Architecture:
    biased = ("q", "k", "v") if config["attention_bias"] else ()
    attention = replace(llama_like.read_attention(config, biased, partial_rope=True), qk_norm=config["use_qk_norm"])
    return _with_experts(config, attention, _after_dense_layers(config))


MODULES = {
    **llama_like.QWEN_MOE_MODULES,
    **llama_like.layer_modules(**{name: f"mlp.shared_experts.{name}_proj" for name in MLP_LINEARS}),
    **in_layers("model.layers", STACKED + DENSE, **{name: f"mlp.{name}_proj" for name in MLP_LINEARS}),
    **in_layers("model.layers", STACKED + DENSE, mlp_norm="post_attention_layernorm"),
    **llama_like.layer_modules(
        q_down="self_attn.q_a_proj",
        q_latent_norm="self_attn.q_a_layernorm",
        q_up="self_attn.q_b_proj",
        kv_down="self_attn.kv_a_proj_with_mqa",
        kv_latent_norm="self_attn.kv_a_layernorm",
        kv_up="self_attn.kv_b_proj",
    ),
}
DEEPSEEK_V3 = Family(
    deepseek_v3,
    "DeepseekV3",
    MODULES,
    draft_tensor="eh_proj.weight",
    fused=FUSED_EXPERTS,
    ambiguous_targets=("gate_proj", "up_proj", "down_proj"),
)

FAMILIES = {
    "deepseek_v3": DEEPSEEK_V3,
    "glm4_moe_lite": replace(DEEPSEEK_V3, architecture=glm4_moe_lite, classes="Glm4MoeLite"),
    "glm4_moe": replace(DEEPSEEK_V3, architecture=glm4_moe, classes="Glm4Moe"),
}
