"""OLMo 2 and 3 normalise each branch's output, and the queries and keys of all heads together."""

from dataclasses import replace

from tpu_engine.models.families import llama_like
from tpu_engine.models.families.definition import Family
from tpu_engine.models.layers.attention import Attention
from tpu_engine.models.spec.architecture import Architecture
from tpu_engine.models.spec.config_values import Config


def _attention(config: Config, rope: Config) -> Attention:
    attention = llama_like.read_attention(config | {"rope_parameters": rope}, llama_like.attention_biases(config))
    return replace(attention, qk_norm=True, norms_all_heads=True)


def _like_olmo(config: Config, attention: Attention) -> Architecture:
    return replace(llama_like.like_llama(config, attention, llama_like.read_mlp(config)), block="output")


def olmo2(config: Config) -> Architecture:
    return _like_olmo(config, _attention(config, config["rope_parameters"]))


def olmo3(config: Config) -> Architecture:
    ropes = config["rope_parameters"]
    full = llama_like.with_layer_types(_attention(config, ropes["full_attention"]), config)
    sliding = _attention(config, ropes["sliding_attention"])
    return _like_olmo(config, replace(full, window_rope=sliding.rope if full.window else None))


MODULES = llama_like.MODULES | llama_like.layer_modules(
    attn_out_norm="post_attention_layernorm", mlp_out_norm="post_feedforward_layernorm"
)

FAMILIES = {"olmo2": Family(olmo2, "Olmo2", MODULES), "olmo3": Family(olmo3, "Olmo3", MODULES)}
