"""Muse Glimmer has Gemma 2's block around gated attention. Every fourth layer is global, and has no RoPE."""

from dataclasses import replace

from tpu_engine.models.families import llama_like
from tpu_engine.models.families.definition import Family
from tpu_engine.models.families.multimodal import with_towers
from tpu_engine.models.layers.gated_attention import GatedAttention
from tpu_engine.models.layers.kind import extended
from tpu_engine.models.spec.architecture import Architecture
from tpu_engine.models.spec.config_values import Config, require


def _attention(config: Config) -> GatedAttention:
    thetas = config["layer_rope_theta"]
    for theta in thetas:  # transformers asks only whether a layer's is zero.
        require({"layer_rope_theta": theta}, layer_rope_theta=(0, config["rope_parameters"]["rope_theta"]))
    plain = llama_like.read_attention(config, llama_like.attention_biases(config))
    plain = replace(
        llama_like.with_layer_types(plain, config),
        query_scale=config["qk_scale_factor"] * plain.head_dim**-0.5,
        unrotated_layers=tuple(depth for depth, theta in enumerate(thetas) if not theta),
    )
    return extended(plain, GatedAttention, norm_eps=config["rms_norm_eps"])


def muse_glimmer(config: Config) -> Architecture:
    return replace(
        llama_like.like_llama(config, _attention(config), llama_like.read_mlp(config, "hidden_activation")),
        block="sandwich",
        norm="rms_plus_one",
        out_norm_eps=config["post_norm_eps"],
        plain_final_norm=True,
        normed_embedding=True,
        output_scale=config["output_multiplier"],
        logit_cap=config["final_logit_softcapping"],
    )


MODULES = llama_like.GEMMA_MODULES | llama_like.layer_modules(attn_gate="self_attn.gate_proj")

FAMILIES = {"muse_glimmer": with_towers(Family(muse_glimmer, "MuseGlimmerText", MODULES), "MuseGlimmer")}
