"""gpt-oss has attention with sinks, and biased experts with a clamped activation."""

from dataclasses import replace

from tpu_engine.models.families import llama_like
from tpu_engine.models.families.definition import Family, expert_pairs
from tpu_engine.models.layers.clamped_experts import ClampedExperts
from tpu_engine.models.layers.kind import extended
from tpu_engine.models.spec.architecture import Architecture
from tpu_engine.models.spec.config_values import Config


def gpt_oss(config: Config) -> Architecture:
    attention = llama_like.read_attention(config, llama_like.attention_biases(config))
    attention = replace(llama_like.with_layer_types(attention, config), sinks=True)
    routed = llama_like.read_experts(config, config["intermediate_size"], renormalised=True)
    if not config["output_router_logits"]:  # Its published coefficient, 0.9, would outweigh the data.
        routed = replace(routed, balance=0.0)
    experts = extended(routed, ClampedExperts, alpha=config["swiglu_alpha"], limit=config["swiglu_limit"])
    return llama_like.like_llama(config, attention, experts)


MODULES = llama_like.MODULES | llama_like.layer_modules(
    attn="self_attn",
    router="mlp.router",
    **expert_pairs("mlp.experts"),
    **{
        "experts.transposed_gate_up": "mlp.experts.{}.gate_up_proj",
        "experts.transposed_down": "mlp.experts.{}.down_proj",
    },
)
FUSED: dict[str, tuple[str, ...]] = {
    "gate_up_proj": ("gate_up_proj.weight",),
    "gate_up_proj_bias": ("gate_up_proj.bias",),
    "down_proj": ("down_proj.weight",),
    "down_proj_bias": ("down_proj.bias",),
}

FAMILIES = {"gpt_oss": Family(gpt_oss, "GptOss", MODULES, fused=FUSED, is_always_fused=True)}
