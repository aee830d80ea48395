"""Qwen3.5, dense or sparse, mixes tokens by delta nets, with gated attention in every fourth layer."""

from dataclasses import replace

from tpu_engine.errors import BadInput
from tpu_engine.models.families import llama_like, qwen_towers
from tpu_engine.models.families.definition import FUSED_EXPERTS, Family
from tpu_engine.models.families.multimodal import LOADED, under, with_towers
from tpu_engine.models.layers.attention import Attention
from tpu_engine.models.layers.delta_net import DeltaNet
from tpu_engine.models.layers.kind import LayerKind, extended
from tpu_engine.models.layers.shared_expert import ExpertsWithShared
from tpu_engine.models.spec.architecture import Architecture
from tpu_engine.models.spec.config_values import Config, activation, require
from tpu_engine.models.spec.stacks import repeating_layers


def read_attention(config: Config) -> Attention:
    require(config, attn_output_gate=(True, None))
    biased = llama_like.attention_biases(config)
    attention = llama_like.read_attention(qwen_towers.without_axes(config), biased, partial_rope=True)
    return replace(attention, qk_norm=True, output_gate=True)


def read_delta_net(config: Config) -> DeltaNet:
    key_heads = config["linear_num_key_heads"]
    heads = config["linear_num_value_heads"]
    if heads % key_heads:
        raise BadInput(f"config.json: linear_num_key_heads = {key_heads} does not divide {heads} value heads")
    return DeltaNet(
        key_heads=key_heads,
        heads=heads,
        key_dim=config["linear_key_head_dim"],
        value_dim=config["linear_value_head_dim"],
        taps=config["linear_conv_kernel_dim"],
        activation=activation(config, "hidden_act"),
        norm_eps=config["rms_norm_eps"],
    )


def read_experts(config: Config, renormalised: bool) -> ExpertsWithShared:
    require(config, mlp_only_layers=([], None))
    routed = llama_like.read_experts(config, config["moe_intermediate_size"], renormalised)
    return extended(routed, ExpertsWithShared, shared_width=config["shared_expert_intermediate_size"])


def _mixers(config: Config) -> dict[str, LayerKind]:
    return {"full_attention": read_attention(config), "linear_attention": read_delta_net(config)}


def hybrid(config: Config, mixers: dict[str, LayerKind], feed_forward: LayerKind) -> Architecture:
    """Return a model whose `layer_types` name these mixers."""
    for layer_type in config["layer_types"]:
        require({"layer_types": layer_type}, layer_types=tuple(mixers))
    groups = repeating_layers([(mixers[layer_type], feed_forward) for layer_type in config["layer_types"]])
    return replace(
        llama_like.like_llama(config, read_attention(config), feed_forward), groups=groups, norm="rms_plus_one"
    )


def dense(config: Config) -> Architecture:
    return hybrid(config, _mixers(config), llama_like.read_mlp(config))


def sparse(config: Config) -> Architecture:
    return hybrid(config, _mixers(config), read_experts(config, renormalised=True))


DELTA_NET_MODULES = llama_like.layer_modules(
    delta_norm="input_layernorm",
    delta="linear_attn",
    delta_qkv="linear_attn.in_proj_qkv",
    delta_gate="linear_attn.in_proj_z",
    delta_rate="linear_attn.in_proj_b",
    delta_decay="linear_attn.in_proj_a",
    delta_conv="linear_attn.conv1d",
    delta_scale="linear_attn.norm",
    delta_out="linear_attn.out_proj",
)
SHARED_EXPERT_MODULES = llama_like.layer_modules(
    shared_gate="mlp.shared_expert_gate", **{name: f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")}
)
MTP = r"^(model\.)?mtp\."  # This is a head for speculative decoding. transformers drops it, and other programs need it.

DENSE = Family(dense, "Qwen3_5Text", llama_like.MODULES | DELTA_NET_MODULES, carried=(MTP,))
SPARSE = Family(
    sparse,
    "Qwen3_5MoeText",
    llama_like.QWEN_MOE_MODULES | DELTA_NET_MODULES | SHARED_EXPERT_MODULES,
    carried=(MTP,),
    fused=FUSED_EXPERTS,
)


def without_tower(text: Family) -> Family:
    """Return the family of a text model without towers, which transformers saves under its names beside them."""
    assert isinstance(text.modules, dict)
    return replace(text, modules=under(LOADED, text.modules), renamed={LOADED: "model."})


FAMILIES = {
    "qwen3_5": with_towers(DENSE, "Qwen3_5", qwen_towers.QWEN3_5),
    "qwen3_5_text": without_tower(DENSE),
    "qwen3_5_moe": with_towers(SPARSE, "Qwen3_5Moe", qwen_towers.QWEN3_5),
    "qwen3_5_moe_text": without_tower(SPARSE),
}
