"""Phi-3 and Phi-4 are Llama with fused projections."""

from dataclasses import replace

from tpu_engine.data.model_facts import NO_LIMIT, PositionLimit
from tpu_engine.models.families import llama_like
from tpu_engine.models.families.definition import Family
from tpu_engine.models.spec.architecture import Architecture
from tpu_engine.models.spec.block import Dropout
from tpu_engine.models.spec.config_values import Config


def phi3(config: Config) -> Architecture:
    attention = llama_like.read_attention(config, partial_rope=True, allows_longrope=True)
    attention = replace(attention, fused="whole", window=config["sliding_window"])
    return replace(
        llama_like.like_llama(config, attention, replace(llama_like.read_mlp(config), fused=True)),
        dropout=Dropout(attention=config["attention_dropout"], residual=config["resid_pdrop"]),
        exact_limit=_longrope_limit(config["rope_parameters"]),
    )


def _longrope_limit(rope_parameters: Config) -> PositionLimit:
    """Past this length, `longrope` turns every token of a sequence by other angles."""
    if rope_parameters.get("rope_type") != "longrope":
        return NO_LIMIT
    return PositionLimit(rope_parameters["original_max_position_embeddings"], "longrope's original length")


MODULES = llama_like.MODULES | llama_like.layer_modules(qkv="self_attn.qkv_proj", gate_up="mlp.gate_up_proj")

FAMILIES = {"phi3": Family(phi3, "Phi3", MODULES)}
